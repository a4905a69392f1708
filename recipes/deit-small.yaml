# DeiT-S from scratch on ImageNet-1k with the diversity terms of Chen et al. (2022).
#
#     vitproof train --config recipes/deit-small.yaml --data imagenet --out runs/deit-small
#
# Not run at full scale. Unlike the original schedule, it has no random erasing or repeated augmentation, and its
# RandAugment excludes the operations that overlap ImageNet-C.
recipe: diverse
model: deit_small_patch16_224
pretrained: false
whole_image: false
epochs: 300
batch_size: 128
lr: 1.0e-3
drop_path: 0.1
optimizer:
  accumulate: 8  # effective batch size 1,024
  weight_decay: 0.05
  warmup: 0.0167  # 5 epochs
  clip_norm: 0
augment:
  policy: randaugment
  min_crop_area: 0.08
  min_fill_area: 1
  flip: true
diversity:
  preset: deit-small
