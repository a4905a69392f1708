recipe: negative
negative:
  views: [infill]
  loss: contrastive
