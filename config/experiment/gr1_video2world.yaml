# @package _global_
# Cosmos-Predict2 Video2World, post-trained on clips of a GR1 robot. Name a folder of videos and
# captions as dataset.source. model=cosmos_14b trains the larger one.
defaults:
  - override /model: cosmos_2b

frames: {height: 432, width: 768}
window: {frames: 93, given: 1}
captions: {template: "The robot arm is performing a task. {task}"}
split: {val_fraction: 0}
model: {given_frames: [1, 5]}
train:
  steps: 100000
  batch_size: 8
  unit: episodes
  drop_last: true
  lr: 4.3158372875155485e-5 # 2 ** -14.5
  schedule: {kind: lambda_linear, warmup: 1000, length: 100000, start: 1e-6, peak: 0.2, floor: 0.1}
  text_dropout: 0.2
  checkpoint_every: 200
  log_every: 10
  workers: 8
checkpoints: {keep_last: 5, keep_every: 10000}
sampling:
  guidance: 8 # 7, as Cosmos counts it
  negative_prompt: A blurred, grainy, still video, with poor light and jerky, unnatural motion.
evaluate: {clips: 8}
resources: {time: 48h}
