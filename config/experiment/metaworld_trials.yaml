# @package _global_
# A policy that learns from its predecessor's successes. The first one is metaworld_mt50 on three
# demonstrations a task. It plays, and the second trains on the demonstrations and the successes.
defaults:
  - metaworld_mt50
  - _self_

dataset:
  source: demo://metaworld/3
  others:
    trials:
      source: rollouts://self
      where: {success: true}

sizes:
  tiny:
    dataset: {source: demo://metaworld/3/door-close+drawer-close}
  small:
    train:
      steps: 5000
      schedule: {length: 5000}
      checkpoint_every: 2500
