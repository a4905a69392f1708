device: cpu
precision: fp32
batch_size: 4
workers: null
image_size: 32
skip_unreadable: false
recipe: robust
model: initial-model
epochs: 4
lr: 0.0003
seed: 0
pretrained: true
model_args: []
head: auto
max_steps: null
label_smoothing: 0.0
drop_path: 0.0
ema_decay: 0.9
interpolate: 0.0
fit_head: false
ramp: 0.0
gradient_checkpointing: false
compile: false
images_per_class: null
train_on_views: false
keep: best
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
  policy: primitives
  min_crop_area: 0.5
  flip: true
  operations: 2
  magnitude: 9
  severity: 3
primitives:
  kinds:
  - warp
  - curve
  - filter
  - smooth
  - ripple
  - remix
  - outline
  - overlay
  share: 0.65
  repeat: 0.3
  depth: 3.0
  strength: 1.0
mixing:
  mixup_alpha: 0.0
  cutmix_alpha: 0.0
  probability: 1.0
negative:
  loss: none
  weight: 1.0
  views:
  - rotate
  tiles: null
  infill_rates:
  - 0.25
  fraction: 1.0
  temperature: 0.1
diversity:
  preset: none
  mixing: 1.0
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
