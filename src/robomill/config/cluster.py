"""Keys for what a cluster offers, and for what a recipe asks of it."""

import re
from dataclasses import field
from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from robomill.config.base import Name, section

MINUTES = {"d": 24 * 60, "h": 60, "m": 1}
LATEST_WARNING = 65535  # seconds; Slurm keeps it in 16 bits


def _as_text(value: object) -> object:
    return str(value) if type(value) in (int, float) else value


Text = Annotated[str, BeforeValidator(_as_text)]
SlurmName = Annotated[Text, Field(pattern=r"^\w[\w.,:@+-]*$")]


@section
class SiteConfig:
    """What is null is left to the profile, and then to Slurm."""

    partition: SlurmName | None = None
    gpu_partition: SlurmName | None = None
    account: SlurmName | None = None
    qos: SlurmName | None = None
    gpu_qos: SlurmName | None = None
    gpu_type: SlurmName | None = None
    scratch: Name | None = None
    """A folder on each node's own disk. The node expands its `$VARIABLES`."""


@section
class ResourcesConfig:
    """Of the train job, for each of its nodes, unless a key's name says otherwise."""

    nodes: PositiveInt = 1
    gpus: NonNegativeInt = 1
    cpus: PositiveInt | None = None
    memory_gb: PositiveInt | None = None
    time: Text = "4h"
    save_seconds: Annotated[int, Field(ge=10, le=LATEST_WARNING)] | None = None
    """How long before the time limit training stops to save."""
    nodelist: Annotated[str, Field(pattern=r"^\w[\w.,\[\]-]*$")] | None = None
    env: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Text] = field(default_factory=dict)
    copy_inputs: bool = False
    model_memory_gb: PositiveInt = 64
    """Host memory for a process that holds a model: a rank, or a step such as evaluate."""
    inference_time: Text = "4h"

    def __post_init__(self) -> None:
        for key in ("time", "inference_time"):
            if not minutes(getattr(self, key)):
                raise ValueError(
                    f"resources.{key}={getattr(self, key)}: give it with units, "
                    "as 48h, 90m or 1d12h."
                )
        if self.warning_seconds > 30 * minutes(self.time):
            raise ValueError(
                f"resources.save_seconds={self.save_seconds} is over half of "
                f"resources.time={self.time}."
            )

    @property
    def warning_seconds(self) -> int:
        return self.save_seconds or min(600, 60 * minutes(self.time) // 4)


def minutes(time: str) -> int:
    """0 for what is no time. Slurm's 48:00:00 is none, since YAML reads it as a number."""
    if not re.fullmatch(r"(\d+[dhm])+", time):
        return 0
    return sum(int(count) * MINUTES[unit] for count, unit in re.findall(r"(\d+)(.)", time))
