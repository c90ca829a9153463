# @package _global_
# What the recipe metaworld_mt50 sets for model=flashwam alone.
train: &shifted {augment: {shift: 3}}

sizes:
  small: {train: *shifted}
