recipe: negative
negative:
  views: [infill]
  loss: l2
