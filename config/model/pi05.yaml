# @package _global_
# pi0.5, which acts on the task and learns by flow matching alone. At size=full it starts from
# lerobot/pi05_base, and its tokenizer is gated: accept PaliGemma's licence on the Hub, and log in.
model:
  type: vla
  weights: {source: lerobot/pi05_base, files: [model.safetensors]}
  width: 2048
  layers: 18
  heads: 8
  head_size: 256
  ffn_width: 16384
  vocabulary: 257152
  vision: {width: 1152, layers: 27, heads: 16, ffn_width: 4304}
  expert: {width: 1024, ffn_width: 4096}
language:
  tokenizer: {source: google/paligemma-3b-pt-224, files: [tokenizer.json]}
  bos: <bos>
  eos: <eos>
codec: &pixels {kind: pixels}
frames: {height: 224, width: 224, fit: pad}
window: {frames: 1, chunk: 50, pad: true}
normalizer: {mode: quantile}
train:
  steps: 30000
  batch_size: 32
  lr: 2.5e-5
  schedule: {kind: cosine, warmup: 1000, length: 30000, floor: 0.1}
  ema: null
  compile: true
validation: {first_samples: 8}
resources: {model_memory_gb: 100}

sizes:
  tiny:
    codec: *pixels
    frames: {height: 48, width: 48}
    window: &short {chunk: 16}
    language: &gpt2
      tokenizer: {source: openai-community/gpt2, revision: main, files: [tokenizer.json]}
      bos: <|endoftext|>
      eos: <|endoftext|>
    model:
      <<: &scratch {weights: null, vocabulary: 52480, head_lr_scale: 1} # with room for FAST
      width: 48
      layers: 2
      heads: 2
      head_size: 32
      ffn_width: 128
      vision: {width: 48, layers: 1, heads: 2, ffn_width: 96, patch: 12}
      expert: {width: 64, ffn_width: 128, channels: null, draws: 2}
    train:
      <<: &by_steps {epochs: null, checkpoint_unit: steps}
      steps: 300
      batch_size: 8
      lr: 3e-3
      schedule: {warmup: 30, length: 300}
      ema: 0.99
      checkpoint_every: 150
      log_every: 25
    validation: {every: 100, loss_samples: 16, clips: 8, videos: 2}
    evaluate: {clips: 64, videos: 3}
    sampling: {steps: 5}
  small:
    codec: *pixels
    frames: {height: 96, width: 96}
    window: *short
    language: *gpt2
    model:
      <<: *scratch
      width: 256
      layers: 4
      heads: 4
      head_size: 64
      ffn_width: 1024
      vision: {width: 192, layers: 4, heads: 3, ffn_width: 768, patch: 12}
      expert: {width: 256, ffn_width: 1024, channels: null, draws: 4}
    train:
      <<: *by_steps
      steps: 2000
      batch_size: 128
      lr: 1e-3
      schedule: {warmup: 200, length: 2000}
      ema: 0.999
      checkpoint_every: 1000
      log_every: 100
    validation: {every: 1000, loss_samples: 256, clips: 256}
