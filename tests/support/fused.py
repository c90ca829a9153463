"""A pi0.5 for inference, with and without its fused path."""

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from robomill.config.diffusion import SamplingConfig
from robomill.inference.pipeline import trained_model, trained_pipeline
from support.families import Family, kinds_of, vla_batch, vla_blueprint
from support.parity import random_model
from support.words import write_tokenizer


def plain_and_fused(device="cpu", bf16=False, **keys):
    """Returns the two models, and a batch. Only the fused one has its weights rounded."""
    blueprint = vla_blueprint(**keys)
    batch = vla_batch(blueprint)
    weights = random_model(Family(blueprint, batch, [])).state_dict()
    for name in weights:  # or it would just repeat its last token
        weights[name] *= 10 if name.startswith("vlm.blocks") and "o_proj" in name else 1
    plain, fused = (
        trained_model(blueprint, weights, Path(), torch.device(device), bf16=rounded)
        for rounded in (False, bf16)
    )
    fused.finalize()
    return plain, fused, {key: values.to(device) for key, values in batch.items()}


def prompted(batch, *lengths, width=9):
    """Returns a batch with a random prompt of each length, padded to `width`."""
    kinds = kinds_of(*(("p" * length).ljust(width, ".") for length in lengths))
    tokens = torch.randint(50, kinds.shape, generator=torch.Generator().manual_seed(sum(lengths)))
    own = {key: values[: len(lengths)] for key, values in batch.items()}
    return own | {
        "kinds": kinds.to(batch["seed"].device),
        "tokens": tokens.to(batch["seed"].device),
    }


@contextmanager
def inferring(device="cpu", bf16=False):
    with torch.no_grad(), torch.autocast(device, torch.bfloat16, bf16, cache_enabled=False):
        yield


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def speaking_pipeline(folder, device="cpu", length=70):
    """Returns the pipeline of a random pi0.5 as `robomill.load` makes it, and a batch for it."""
    write_tokenizer(folder)
    blueprint = vla_blueprint(speaks=False, vocabulary=1024)
    language = replace(blueprint.samples.language, length=length)
    blueprint = replace(blueprint, samples=replace(blueprint.samples, language=language))
    weights = random_model(Family(blueprint, {}, [])).state_dict()
    new = trained_pipeline(blueprint, weights, folder, None, torch.device(device), "bf16")
    batch = {"seed": torch.arange(1), "actions": torch.zeros(1, 4, 2)}
    batch["video"] = torch.randint(256, (1, 2, 1, 8, 8, 3), dtype=torch.uint8)
    return new(SamplingConfig(steps=3), negative=None, tokenizer=folder, replays=True), batch
