# @package _global_
# A Push-T policy from scratch, on the 206 human demonstrations. Name them as dataset.source.
defaults:
  - override /model: flashwam

size: small

dataset: {fps: 10}
split: {val_fraction: 0} # the simulator judges it
state: {channels: [0, 1]} # the pusher's position, and not the block's pose
actions: {mode: relative, anchors: [0, 1]}
normalizer: {mode: z_score}
model:
  text: false
  expert: {layers: 4}
train:
  resident_frames: true
  augment:
    # The T and its goal are symmetric about this line: (x, y) becomes (512 - y, 512 - x).
    mirror:
      axis: antidiagonal
      action: &reflection [[0, -1, 512], [-1, 0, 512]]
      state: *reflection
sampling: {steps: 2}
rollouts:
  environment: pusht
  execute: 8
  select: {episodes: 200}

sizes:
  tiny:
    rollouts: {episodes: 8, videos: 1, select: {episodes: 4}}
