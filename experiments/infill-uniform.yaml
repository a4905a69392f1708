recipe: negative
negative:
  views: [infill]
  loss: uniform
