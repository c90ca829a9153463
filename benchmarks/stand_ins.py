"""Generated recordings and random encoders, with the shapes of real ones."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from robomill.config.model import Blueprint
from robomill.models.model import build_model

WAN_21_VAE: dict[str, Any] = {}  # diffusers' defaults
WAN_22_VAE: dict[str, Any] = {
    "z_dim": 48,
    "latents_mean": [0.0] * 48,
    "latents_std": [1.0] * 48,
    "base_dim": 160,
    "decoder_base_dim": 256,
    "is_residual": True,
    "in_channels": 12,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
}
WIDTHS = {"action": 12, "observation.state": 16}
FPS = 10
SENTENCE = "Pick up the red cup on the left side of the table and put it in the sink."  # 18 tokens


def random_weights(blueprint: Blueprint, device: torch.device) -> dict[str, Tensor]:
    """None is zero, as a new model's gates are: a GPU multiplies zeros faster."""
    with device:
        weights = build_model(blueprint).state_dict()
    for weight in weights.values():
        if weight.is_floating_point() and not weight.any():
            weight.normal_(std=0.02)
    return weights


def save_vae(folder: Path, device: torch.device, **config: Any) -> Path:
    from diffusers import AutoencoderKLWan

    torch.manual_seed(0)
    with device:
        AutoencoderKLWan(**config).save_pretrained(folder)
    return folder


def save_text_encoder(folder: Path, channels: int) -> Path:
    from transformers import AutoTokenizer, T5Config, T5EncoderModel

    AutoTokenizer.from_pretrained("google-t5/t5-small").save_pretrained(folder)
    torch.manual_seed(0)
    config = T5Config(d_model=channels, d_ff=64, num_layers=1)
    T5EncoderModel(config).half().save_pretrained(folder)
    return folder


def write_recordings(
    root: Path, episodes: int, cameras: int, shape: tuple[int, int, int], sentences: int
) -> Path:
    """LeRobot v2.1, with videos of `shape` (frames, height, width) coded as LeRobot does."""
    from robomill.sources.lerobot.info import USUAL_PATHS

    paths, random = USUAL_PATHS["v2.1"], np.random.default_rng(0)
    names, rows = [f"observation.images.{view:02d}" for view in range(cameras)], np.arange(shape[0])
    task = " ".join([SENTENCE] * sentences)
    for episode in range(episodes):
        place = {"episode_index": episode, "episode_chunk": 0}
        columns = {
            name: random.normal(size=(len(rows), width)).cumsum(0).astype(np.float32).tolist()
            for name, width in WIDTHS.items()
        }
        columns |= {"timestamp": rows / FPS, "frame_index": rows, "task_index": 0 * rows}
        columns |= {"episode_index": 0 * rows + episode, "index": episode * len(rows) + rows}
        pq.write_table(pa.table(columns), _made(root / paths["data_path"].format(**place)))
        for name in names:
            video = root / paths["video_path"].format(video_key=name, **place)
            _write_video(_made(video), shape, random)
    records = {
        "episodes": [
            {"episode_index": e, "tasks": [task], "length": len(rows), "rain": False}
            for e in range(episodes)
        ],
        "tasks": [{"task_index": 0, "task": task}],
    }
    for name, lines in records.items():
        _made(root / f"meta/{name}.jsonl").write_text("\n".join(map(json.dumps, lines)))
    features = {name: {"dtype": "video", "shape": [*shape[1:], 3]} for name in names}
    features |= {name: {"dtype": "float32", "shape": [width]} for name, width in WIDTHS.items()}
    info = {"codebase_version": "v2.1", "fps": FPS, "chunks_size": 1000, "features": features}
    (root / "meta/info.json").write_text(json.dumps(info | paths))
    return root


def _write_video(path: Path, shape: tuple[int, int, int], random: np.random.Generator) -> None:
    """A pan over coloured patches with some grain."""
    import av
    import cv2

    frames, height, width = shape
    size = (width + frames, height)
    scene = cv2.resize(random.uniform(30, 220, (height // 24, size[0] // 24, 3)), size)
    scene += cv2.resize(random.normal(0, 6, (height // 4, size[0] // 4)), size)[..., None]
    with av.open(path, "w") as file:
        stream = file.add_stream("libsvtav1", FPS, {"g": "2", "crf": "30", "preset": "12"})
        stream.height, stream.width = height, width
        for frame in range(frames):
            picture = scene[:, frame : frame + width].clip(0, 255).astype(np.uint8)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        file.mux(stream.encode())


def _made(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
