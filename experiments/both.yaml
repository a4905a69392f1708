recipe: diverse
negative:
  loss: uniform
