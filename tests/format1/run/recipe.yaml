device: auto
precision: fp32
batch_size: 6
workers: null
image_size: 32
skip_unreadable: false
recipe: robust
model: start
epochs: 3
lr: 0.003
seed: 0
pretrained: true
model_args: []
head: auto
max_steps: null
label_smoothing: 0.0
drop_path: 0.0
ema_decay: 0.0
gradient_checkpointing: false
compile: false
images_per_class: null
train_on_views: false
keep: last
search: []
val_share: null
split_seed: 0
checkpoint_seconds: 120.0
tensorboard: false
optimizer:
  name: adamw
  weight_decay: 0.05
  momentum: 0.9
  warmup: 0.1
  layer_decay: 0.85
  head_lr_scale: 10.0
  clip_norm: 1.0
  accumulate: 1
augment:
  policy: augmix
  min_crop_area: 0.5
  flip: true
  operations: 2
  magnitude: 9
  severity: 3
mixing:
  mixup_alpha: 0.0
  cutmix_alpha: 0.0
  probability: 1.0
negative:
  loss: uniform
  weight: 1.0
  views:
  - rotate
  tiles: null
  infill_rates:
  - 0.25
  fraction: 0.25
  temperature: 0.1
diversity:
  preset: none
  mixing: null
  within: null
  across: null
  attention: null
  weights: null
  within_measure: cosine
  across_measure: contrastive
  attention_measure: cosine
  weights_measure: eigenvalue_gap
  within_layers:
  - -1
  across_layers:
  - 0
  attention_blocks:
  - 0
  weights_blocks: null
  matrices:
  - query
  - key
  - value
  patch_head: separate
  average_class_token: false
