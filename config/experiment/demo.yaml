# @package _global_
# An action-conditioned world model of Push-T, from demonstrations that a scripted planner records
# on the spot. With dataset.source=X it is a first model of any dataset with a camera and actions.
defaults:
  - override /model: wan

size: tiny

dataset:
  source: demo://pusht/192

# size=full: Wan2.1 1.3B, fine-tuned from its published weights.
frames: {height: 256, width: 256}
window: {frames: 17, given: 1}
train:
  steps: 5000
  batch_size: 8
  lr: 2e-5
  schedule: {kind: constant, warmup: 200}
  compile: true
