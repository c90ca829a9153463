# @package _global_
# Cosmos-Predict2 Video2World 2B. NVIDIA's repository is gated: accept its terms, and `hf auth login`.
defaults:
  - /presets@_global_: from_scratch

model:
  type: video
  weights: {source: nvidia/Cosmos-Predict2-2B-Video2World, files: [model-720p-16fps.pt]}
  backbone: cosmos
  width: 2048
  layers: 28
  heads: 16
  ffn_width: 8192
  adaln_rank: 256
  fp32_stream: false
  rope_scale: [1, 3, 3]
  flow: {levels: log_normal, shift: 1, shift_by_frames: true, loss_scale: 10, given_level: 1e-4}
text:
  encoder: {source: nvidia/Cosmos-Predict2-2B-Video2World, folders: [text_encoder, tokenizer]} # T5-11B
codec:
  wan_vae: {source: nvidia/Cosmos-Predict2-2B-Video2World, folders: [vae]}
train: {betas: [0.9, 0.99], weight_decay: 0.1, ema: null, dropped_text: zeros, compile: true}
sampling: {steps: 35, solver: two_step}
evaluate: {clips: 16, batch_size: 1}
resources: {gpus: 8}
parallel: {shard_size: 8}

sizes:
  tiny: {model: {adaln_rank: 32}}
  small: {model: {adaln_rank: 64}}
