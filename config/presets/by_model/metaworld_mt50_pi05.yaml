# @package _global_
# What the recipe metaworld_mt50 sets for model=pi05 alone.
train: {augment: {shift: 3}}
