# @package _global_
# An action-conditioned world model of Push-T, from demonstrations that a scripted planner records
# on the spot. With dataset.source=X it is a first model of any dataset with a camera and actions.
defaults:
  - override /model: wan

size: tiny

dataset:
  source: demo://pusht/192
