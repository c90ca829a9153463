"""This process's place among the ranks that torchrun started."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from robomill.config.training import TrainConfig
from robomill.errors import ConfigError


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    @property
    def leads(self) -> bool:
        """The one rank that writes files and prints."""
        return self.rank == 0

    def total(self, values: Tensor) -> Tensor:
        """The sum over ranks, in place. Every rank must call it."""
        if self.size > 1:
            dist.all_reduce(values)
        return values

    def meet(self) -> None:
        self.total(torch.zeros(1, device=self.device)).item()


@contextmanager
def join_world(train: TrainConfig) -> Iterator[World]:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = torch.device("cpu")
    gpus = torch.cuda.device_count()
    if train.device == "cuda" or (train.device == "auto" and gpus):
        if gpus < int(os.environ["LOCAL_WORLD_SIZE"]):
            raise ConfigError(
                f"train.device={train.device} needs a GPU for each of train.ranks={train.ranks}, "
                f"and this machine shows {gpus}. train.device=cpu needs none."
            )
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    if size > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield World(rank, size, device)
    if size > 1:
        dist.destroy_process_group()
