recipe: negative
negative:
  fraction: 0.25
