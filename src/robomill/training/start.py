"""The state that training starts from: new, or that of the run's last checkpoint."""

from pathlib import Path

import torch

from robomill.artifacts.job import Job
from robomill.config.training import TrainConfig
from robomill.features.codecs import load_codec
from robomill.loading.inputs import draw_blueprint
from robomill.models.model import Model, build_model
from robomill.training.checkpoint import TrainingState, codec_folder, read_blueprint
from robomill.training.ema import Ema


def starting_state(job: Job, checkpoint: Path | None, device: torch.device) -> TrainingState:
    """A checkpoint's own statistics and fitted codec count, not those of a rebuilt cache."""
    config = job.config("train", TrainConfig)
    blueprint = read_blueprint(checkpoint) if checkpoint else draw_blueprint(job)
    torch.manual_seed(job.config("seed", int))
    model = build_model(blueprint)
    if job.has("weights") and not checkpoint:
        model.load_published(job.input("weights"))
    model.to(device)
    codec = None
    if job.has("codec"):
        shape = blueprint.samples.clip.codec
        folder = codec_folder(job, shape, checkpoint) if checkpoint else job.input("codec")
        codec = load_codec(shape, folder).to(device)
    ema = None if config.ema is None else Ema(model, config.ema)
    state = TrainingState(model, ema, _adamw(model, config), codec)
    if checkpoint:
        state.load(checkpoint)
    return state


def _adamw(model: Model, config: TrainConfig) -> torch.optim.AdamW:
    """Only the matrices of layers decay: not biases, norms or tables."""
    decays: dict[bool, list[tuple[str, torch.Tensor]]] = {True: [], False: []}
    for name, weight in model.named_parameters():
        decays[name.endswith("weight") and weight.ndim > 1].append((name, weight))
    groups = [
        {"params": weights, "weight_decay": config.weight_decay if decay else 0}
        for decay, weights in decays.items()
        if weights
    ]
    return torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, fused=True)
