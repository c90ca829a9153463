# @package _global_
# size=tiny and size=small of the multi-view models. They keep a recipe's block type, views, streams,
# tasks and kind of schedule, and change what a narrow model from scratch needs.
sizes:
  tiny:
    frames: {height: 48, width: 48}
    window: {frames: 9, given: 1, stride: 1}
    model:
      <<: &scratch
        weights: null
        patch: 1
        fp32_stream: true
        learned_positions: true
        residual: true
        actions: {span: frame, scale: 1, pad_to: null, octaves: 4}
        flow: {predict: clean, levels: uniform, shift: 5, shift_by_frames: false, weighting: plain, loss_scale: 1}
      width: 96
      layers: 2
      heads: 3
      ffn_width: 192
    train:
      <<: &training {drop_last: false, weight_decay: 0.01, log_every: 50}
      steps: 500
      batch_size: 4
      lr: 3e-3
      schedule: {warmup: 30, length: 500, peak: 1, floor: 0.02}
      checkpoint_every: 250
    sampling: &sampling {steps: 5, shift: null, guidance: 1, negative_prompt: ""}
    validation: {every: 250, loss_samples: 16, clips: 4, steps: null, videos: 1}
    evaluate: {clips: 32, videos: 2, batch_size: 8}
    monitor: &unwatched {snapshot_every: null, profile_every: null}
  small:
    frames: {height: 96, width: 96}
    window: {frames: 9, given: 1, stride: 1}
    model: {<<: *scratch, width: 384, layers: 8, heads: 6, ffn_width: 1536}
    train:
      <<: *training
      steps: 4000
      batch_size: 32
      lr: 1e-3
      schedule: {warmup: 200, length: 4000, peak: 1, floor: 0.02}
      checkpoint_every: 1000
    sampling: {<<: *sampling, steps: 10}
    validation: {every: 1000, loss_samples: 128, clips: 32, steps: null, videos: 2}
    evaluate: {clips: 256, videos: 6, batch_size: 32}
    monitor: *unwatched
