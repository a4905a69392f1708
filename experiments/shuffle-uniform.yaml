recipe: negative
negative:
  views: [shuffle]
  loss: uniform
