# @package _global_
# A policy that learns from its predecessor's successes. The first one is metaworld_mt50 on three
# demonstrations a task. It plays, and the second trains on the demonstrations and the successes.
defaults:
  - metaworld_mt50
  - _self_

seed: 0
dataset:
  source: demo://metaworld/3
  others:
    trials:
      source: rollouts://metaworld_mt50
      overrides:
        - dataset.source=${dataset.source}
        - seed=${seed}
        - train.steps=${train.steps}
        - train.schedule.length=${train.schedule.length}
        - rollouts.episodes=${rollouts.episodes}
      where: {success: true}

sizes:
  tiny:
    dataset: {source: demo://metaworld/3/door-close+drawer-close}
