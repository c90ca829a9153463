# @package _global_
defaults:
  - metaworld_mt50_flashwam
