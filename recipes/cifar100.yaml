# ViT-B/16 fine-tuned on CIFAR-100 with shuffled views and the uniform loss (Qin et al., 2022, section 5.1), on the
# schedule of Dosovitskiy et al. (2021).
#
#     vitproof train --config recipes/cifar100.yaml --data cifar100 --out runs/cifar100
#
# Not run at full scale. Qin et al. report 92.6% on clean and 77.0% on corrupted images, against 91.8% and 74.6%
# without negative views.
recipe: negative
model: vit_base_patch16_224.augreg_in21k
image_size: 384
whole_image: false
epochs: 110
max_steps: 10000
batch_size: 32
lr: 0.01
optimizer:
  name: sgd
  accumulate: 16  # effective batch size 512
  warmup: 0.05
  layer_decay: 1
  head_lr_scale: 1
augment:
  min_crop_area: 0.08
  min_fill_area: 1
  flip: true
negative:
  views: [shuffle]
