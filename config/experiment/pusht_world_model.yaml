# @package _global_
# A Push-T world model from scratch in which policies can be scored. Name the 206 human
# demonstrations as dataset.source.
defaults:
  - override /model: wan

size: small

dataset: {fps: 10}
# With actions measured from the pusher, a shifted picture is as true as the original.
actions: {mode: relative, anchors: [0, 1]}
codec: {linear: {time_stride: 1}}
model: {text: false}
train:
  resident_frames: true
  weight_decay: 0.05
  augment:
    shift: 4
    # The T and its goal are symmetric about this line: (x, y) becomes (512 - y, 512 - x).
    mirror:
      axis: antidiagonal
      action: &reflection [[0, -1, 512], [-1, 0, 512]]
      state: *reflection
horizon: {frames: 25}

sizes:
  tiny:
    window: &one_frame {frames: 2, frame_step: 4}
  small:
    window: *one_frame
    model:
      residual: false
      # Only at high noise is the T's pose hidden. Noise on given frames teaches it to mend its own.
      flow: {shift: 40, given_noise: [0, 0.6]}
    train:
      steps: 12000
      batch_size: 128
      schedule: {length: 12000}
      cuda_graph: true
      checkpoint_every: 4000
      log_every: 250
    validation: {every: 2000, loss_samples: 512}
    sampling: {steps: 2}
