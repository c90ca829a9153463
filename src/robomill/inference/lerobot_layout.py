"""Says what LeRobot's pi0.5 can express, so that planning refuses any other model."""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from robomill.config.experiment import Experiment
from robomill.config.samples import SampleConfig
from robomill.utils.errors import ConfigError

PUBLISHED_SIZES = {
    "model.width": 2048,
    "model.layers": 18,
    "model.heads": 8,
    "model.head_size": 256,
    "model.ffn_width": 16384,
    "model.vocabulary": 257152,
    "model.vision.width": 1152,
    "model.vision.layers": 27,
    "model.vision.heads": 16,
    "model.vision.ffn_width": 4304,
    "model.vision.patch": 14,
    "model.expert.width": 1024,
    "model.expert.ffn_width": 4096,
}
"""The only sizes that LeRobot builds."""
PLUGIN = "The package lerobot_policy_robomill runs any export in LeRobot, without this key."


class DataFacts(NamedTuple):
    """What the layout depends on, and only the data can tell."""

    flip: str | None
    rotating: list[str]
    """The roles, `action` or `state`, in which rotations are made continuous."""
    widths: dict[str, int]
    """The number of channels by role, or 0 where it is not known."""


def require_lerobot_layout(config: Experiment, samples: SampleConfig, data: DataFacts) -> None:
    """Raises a ConfigError with the keys to change, unless LeRobot would act as the model does."""
    if config.model.type != "vla":
        raise ConfigError(
            f"export.lerobot=true is for pi0.5, not a {config.model.type} model. {PLUGIN}"
        )
    if faults := [*size_faults(config), *_faults(config, samples), *data_faults(samples, data)]:
        raise refusal(faults)


def refusal(faults: list[str]) -> ConfigError:
    """Returns the error that lists the settings which the layout needs."""
    finding = "export.lerobot=true, but LeRobot's pi0.5 cannot express this model."
    return ConfigError("\n  ".join([f"{finding} {PLUGIN} Unset it, or set:", *faults]))


def data_faults(samples: SampleConfig, data: DataFacts) -> Iterator[str]:
    """Yields the settings that this data needs. Of a remote source, planning knows only some."""
    if data.flip not in (None, "none"):
        yield f"dataset.flip=none, not {data.flip}"
    yield from (f"dataset.{role}_rotations=[]" for role in data.rotating)
    is_relative = samples.actions and samples.actions.state
    if is_relative and 0 < data.widths.get("state", 0) < data.widths.get("action", 0):
        yield "actions.mode=absolute, since the state has fewer channels than the action"


def size_faults(config: Experiment) -> Iterator[str]:
    """Yields the sizes in which a pi0.5 differs from the published one."""
    for key, size in PUBLISHED_SIZES.items():
        if (value := attrgetter(key)(config)) != size:
            yield f"{key}={size}, not {value}"


def _faults(config: Experiment, samples: SampleConfig) -> Iterator[str]:
    actions, state, sampling = samples.actions, samples.state, config.sampling
    assert actions and samples.language
    anchors = enumerate(actions.anchors or [])
    departures = {
        "model.proprio=true": not state,
        "state.channels=null": state and state.channels,
        "language.recipe=null": samples.language.recipe,
        "captions.template='{task}'": config.captions.prompts.template != "{task}",
        "frames.fit=pad": samples.clip.frames.fit != "pad",
        "dataset.layout=null": actions.layout,
        "dataset.others={}": samples.others,
        "actions.anchors, each to its own index or null": any(
            anchor not in (channel, None) for channel, anchor in anchors
        ),
        "sampling.solver=euler": sampling.solver != "euler",
        "sampling.shift=null": sampling.shift not in (None, 1),
        "sampling.ensemble=null": sampling.ensemble,
    }
    yield from (setting for setting, departs in departures.items() if departs)
