# @package _global_
# pi0.5 with its language side, on RoboCasa with subtasks, memory and questions. Put or link the
# dataset at dataset.source.
defaults:
  - override /model: pi05

dataset: {source: data/robocasa}
expect: {episodes: 32043}
filter: {require: [subtask]}
split: {val_fraction: 0.01}
frames: {store: source} # a run sees only a small share of them
window: {chunk: 30}
language:
  recipe: subtask_memory_vqa
  length: 256
  fast: {length: 256}
model: {views: 3, insulate: true, losses: {flow: 5}, head_lr_scale: 5}
train:
  steps: 5000
  batch_size: 288
  lr: 5e-5
  schedule: {length: 5000}
  ema: 0.999
  augment: {random: {count: 3}}
  checkpoint_every: 5000
  workers: 4
  prefetch: 4
  log_every: 100
validation: {every: 1000, clips: 64, videos: 4}
parallel: {shard_size: 8}
resources: {gpus: 8, time: 48h}

sizes:
  tiny: &trial
    split: {val_fraction: null}
    frames: {store: auto}
  small: *trial
