recipe: negative
negative:
  views: [shuffle]
  loss: l2
