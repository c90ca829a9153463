"""A pi0.5 for inference, with and without its fused path."""

from contextlib import contextmanager
from pathlib import Path

import torch

from robomill.inference.pipeline import trained_model
from support.families import Family, kinds_of, vla_batch, vla_blueprint
from support.parity import random_model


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
