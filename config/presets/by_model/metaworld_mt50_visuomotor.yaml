# @package _global_
# What the recipe metaworld_mt50 sets for model=visuomotor alone.
model: {text: true, state_noise: 0.003}
frames: &recorded {height: 128, width: 128}
window: {chunk: 16}
train: {augment: {shift: 3}}

sizes:
  small:
    model: {encoder: resnet18, resnet_stages: 3, encoder_lr_scale: 0.5, head: flow}
    frames: *recorded
    train:
      steps: 17000
      batch_size: 512
      schedule: {length: 17000}
      augment: {shift: 7}
      checkpoint_every: 8500
    sampling: {steps: 4}
