# Equal-time control for PACS: 9 epochs of `plain` take at least as long as the default 6 epochs of `robust`.
recipe: plain
epochs: 9
