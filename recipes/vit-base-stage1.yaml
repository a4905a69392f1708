# ViT-B/16 from scratch on ImageNet-1k at 224 px with negative views (Qin et al., 2022, tables 1 and 2), on the
# schedule of Dosovitskiy et al. (2021). vit-base-stage2.yaml continues it.
#
#     vitproof train --config recipes/vit-base-stage1.yaml --data imagenet --out runs/vit-base-stage1
#
# Not run at full scale. For table 2, add --augment.policy randaugment or augmix to this stage only. For the paper's
# choice of lambda, add --search negative.weight=0.5,1,1.5.
recipe: negative
model: vit_base_patch16_224
model_args: [pos_drop_rate=0.1, proj_drop_rate=0.1]
pretrained: false
whole_image: false
epochs: 300
batch_size: 128
lr: 3.0e-3
optimizer:
  accumulate: 32  # effective batch size 4,096
  weight_decay: 0.3
  warmup: 0.107  # 10,000 steps
augment:
  min_crop_area: 0.08
  min_fill_area: 1
  flip: true
