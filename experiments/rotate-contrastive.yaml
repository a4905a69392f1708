recipe: negative
negative:
  views: [rotate]
  loss: contrastive
