# @package _global_
# As flashwam, but with an action layer beside each video layer, which reads just that one, and
# starts from its published weights.
defaults:
  - flashwam

model:
  expert:
    layers: ${model.layers}
    reads: layers
    undo_rope: false
    cross_attention: true
    init: video

sizes: # these have no weights
  tiny: &from_scratch {model: {expert: {init: random}}}
  small: *from_scratch
