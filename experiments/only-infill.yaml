recipe: plain
train_on_views: true
negative:
  views: [infill]
