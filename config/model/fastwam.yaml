# @package _global_
# As flashwam, but with an action layer beside each video layer, which reads just that one.
defaults:
  - flashwam

model:
  expert: {layers: "${model.layers}", reads: layers, undo_rope: false, cross_attention: true}
