recipe: negative
negative:
  views: [rotate]
  loss: uniform
