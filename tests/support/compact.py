"""Models that are wide enough for 8-bit moments and FP8, and checks of them on any device."""

import torch

from robomill.training.optim import OffloadedEma
from support.adapted import take_steps
from support.alone import new_train_state
from support.families import COSMOS, Family, random_batch, video_blueprint, wam_blueprint

# Neither the tokens nor the rows of all matrices divide by 16, or among two ranks.
WIDE = {
    name: Family(blueprint, random_batch(blueprint), [])
    for name, blueprint in {
        "Wan": video_blueprint(width=64, ffn_width=81, frames=5, size=(16, 48)),
        "Cosmos": video_blueprint(**COSMOS | {"adaln_rank": 16}, width=64, ffn_width=128),
        "FlashWAM": wam_blueprint(width=64, ffn_width=128),
    }.items()
}
COMPACT = {
    "precision": "fp8",
    "optimizer": "adamw_8bit",
    "frozen_precision": "bf16",
    "freeze": ["*.blocks.0.self_attn"],
}


def randomized(family, world, **keys):
    """No weight is zero, since a gate that is hides the layers behind it."""
    train_state, random = new_train_state(family, world, **keys), torch.Generator().manual_seed(0)
    for weight in train_state.model.parameters():
        weight.data.copy_(0.1 * torch.randn(weight.shape, generator=random))
    return train_state


def gradient_of(family, world, prepare=lambda block: None, **keys):
    """Returns the gradients of the blocks as one vector, and the train state."""
    train_state = randomized(family, world, **keys)
    for block in train_state.model.blocks:
        prepare(block)
    train_state.accumulate([family.batch])
    weights = (weight for block in train_state.model.blocks for weight in block.parameters())
    return torch.cat([w.grad.flatten() for w in weights if w.grad is not None]), train_state


def assert_offloading_changes_nothing(family, world):
    """Both averages follow one model, whose steps need not be deterministic."""
    train_state = new_train_state(family, world)
    usual, offloaded = train_state.ema, OffloadedEma(train_state.model, train_state.config)
    train_state.ema = offloaded
    for step in range(1, 5):
        take_steps(train_state, family.batch, [step])
        usual.update(step)
    expected = {name: average.cpu() for name, average in usual.by_every_name().items()}
    rounding = 1e-6 * (world.device.type == "cpu")  # whose vector instructions round otherwise
    torch.testing.assert_close(offloaded.by_every_name(), expected, rtol=0, atol=rounding)
    with offloaded.swapped_in():
        found = {name: w.detach().cpu() for name, w in train_state.model.named_parameters()}
        torch.testing.assert_close(found, expected, rtol=0, atol=rounding)
