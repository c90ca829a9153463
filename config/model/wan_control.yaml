# @package _global_
# Wan2.1-Fun-V1.1-1.3B-Control: video from text and a control stream.
defaults:
  - /presets@_global_: from_scratch

model:
  type: video
  weights:
    source: &repository alibaba-pai/Wan2.1-Fun-V1.1-1.3B-Control
    files: [diffusion_pytorch_model.safetensors, config.json]
  surgery: {unused: [ref_conv]} # it would add a frame of tokens for a reference picture
  backbone: wan_control
  width: 1536
  layers: 30
  heads: 12
  ffn_width: 8960
  fp32_stream: false
  control: canny
  flow: {levels: uniform, shift: 5}
text:
  encoder: {source: *repository, folders: [google/umt5-xxl], files: [models_t5_umt5-xxl-enc-bf16.pth]}
codec:
  wan_vae: {source: *repository, folders: [], files: [Wan2.1_VAE.pth]}
train: {compile: true}
evaluate: {clips: 64, batch_size: 1}

sizes: # from scratch, the CLIP branch and the reference stream would only be in the way
  tiny: {model: {backbone: wan}}
  small: {model: {backbone: wan}}
