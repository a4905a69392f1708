recipe: negative
negative:
  views: [rotate]
  loss: l2
