# @package _global_
# One policy for Meta-World's 50 tasks, from demonstrations that its scripted experts record on the
# spot. It sees the image, the hand's position, the gripper and the task's text.
defaults:
  - override /presets/by_model: metaworld_mt50_${model}
  - override /model: visuomotor

size: small

dataset: {source: demo://metaworld/50}
split: {val_fraction: 0} # the simulator judges it
text: {length: 24}
train: {resident_frames: true} # the shift is in each model's file, since a key here would win
rollouts:
  environment: metaworld
  episodes: 20
  execute: 4
resources: {model_memory_gb: 24} # for 128 simulators that render on the CPU

sizes:
  tiny:
    dataset: {source: demo://metaworld/4/door-close+drawer-close, shard_size: 4}
    rollouts: {tasks: [door-close, drawer-close], episodes: 2, max_steps: 120, videos: 1}
