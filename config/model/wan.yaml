# @package _global_
# A video world model on the Wan transformer: given frames, actions and text in, video out.
model:
  type: robomill.config.video_model.VideoModelConfig
  weights:
    source: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
    folders: [transformer]
  width: 1536
  layers: 30
  heads: 12
  ffn_width: 8960

sizes:
  tiny:
    frames: {height: 48, width: 48}
    window: {frames: 5, given: 1}
    model:
      weights: null
      width: 96
      layers: 3
      heads: 3
      ffn_width: 192
      patch: 1
      given_as: channels
      learned_positions: true
      flow: {predict: clean, shift: 3}
    train:
      steps: 2400
      batch_size: 16
      lr: 2e-3
      schedule: {kind: cosine, warmup: 100, length: 2400, floor: 0.02}
      ema: 0.99
      validate_every: 200
      checkpoint_every: 400
  small:
    frames: {height: 96, width: 96}
    window: {frames: 9, given: 1}
    model:
      weights: null
      width: 384
      layers: 8
      heads: 6
      ffn_width: 1536
      patch: 1
      given_as: channels
      learned_positions: true
      flow: {predict: clean, shift: 3}
    train:
      steps: 6000
      batch_size: 64
      lr: 1e-3
      schedule: {kind: cosine, warmup: 200, length: 6000, floor: 0.02}
      checkpoint_every: 2000
