# The mixup, CutMix and label smoothing of `diverse`, without its diversity terms.
recipe: diverse
diversity:
  preset: none
