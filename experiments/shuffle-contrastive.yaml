recipe: negative
negative:
  views: [shuffle]
  loss: contrastive
