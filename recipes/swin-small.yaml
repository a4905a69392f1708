# Swin-S from scratch on ImageNet-1k with the diversity terms of Chen et al. (2022).
#
#     vitproof train --config recipes/swin-small.yaml --data imagenet --out runs/swin-small
#
# Not run at full scale. Unlike the original schedule, it has no random erasing, and its RandAugment
# excludes the operations that overlap ImageNet-C.
recipe: diverse
model: swin_small_patch4_window7_224
pretrained: false
whole_image: false
epochs: 300
batch_size: 128
lr: 1.0e-3
drop_path: 0.3
optimizer:
  accumulate: 8  # effective batch size 1,024
  weight_decay: 0.05
  warmup: 0.0667  # 20 epochs
  clip_norm: 5
augment:
  policy: randaugment
  min_crop_area: 0.08
  min_fill_area: 1
  flip: true
diversity:
  preset: swin-small
