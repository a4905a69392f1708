# Stage 2: fine-tunes the run of vit-base-stage1.yaml at 384 px, with negative views and no augmentation policy.
#
#     vitproof train --config recipes/vit-base-stage2.yaml --data imagenet --out runs/vit-base-stage2
#
# Not run at full scale. Qin et al. (2022) report 78.2% on ImageNet-1k and 52.4% on ImageNet-C, against 77.6% and
# 50.8% without negative views.
recipe: negative
model: runs/vit-base-stage1
model_args: [pos_drop_rate=0.0, proj_drop_rate=0.0]
image_size: 384
whole_image: false
epochs: 8  # 20,000 steps
batch_size: 32
lr: 0.03
optimizer:
  name: sgd
  accumulate: 16  # effective batch size 512
  warmup: 0.025
  layer_decay: 1
augment:
  min_crop_area: 0.08
  min_fill_area: 1
  flip: true
