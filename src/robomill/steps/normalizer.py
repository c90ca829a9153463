"""Computes the statistics of the kept training episodes."""

from collections.abc import Iterator

import numpy as np

from robomill.artifacts.job import Job
from robomill.config.data import WindowConfig
from robomill.config.samples import Streams
from robomill.curate.statistics import describe
from robomill.store.selection import episodes_of, write_stats
from robomill.store.staged import Staged
from robomill.transforms.actions import Values, origins


def run(job: Job) -> None:
    streams, tolerance = job.config("streams", Streams), job.config("tolerance", float)
    window = job.optional("relative_window", WindowConfig)
    staged, episodes = Staged(job.inputs("stage")), episodes_of(job.input("filter"), "train")
    columns = {name: list(staged.column(name, episodes).values()) for name in streams.columns}
    channels = {name: iter(np.concatenate(values).T) for name, values in columns.items()}
    if window and streams.action and streams.state:
        actions, states = columns[streams.action], columns[streams.state]
        anchors = job.spec.config["anchors"]
        bases = [origins(state, actions[0].shape[1], anchors) for state in states]
        channels[streams.action] = _relative_channels(actions, bases, window)
    write_stats(job.out, {name: describe(values, tolerance) for name, values in channels.items()})


def _relative_channels(
    actions: list[Values], bases: list[Values], window: WindowConfig
) -> Iterator[Values]:
    """A relative action depends on its window's start, so each counts once for each window."""
    starts = [np.array(window.starts(len(episode)))[:, None] for episode in actions]
    steps = np.arange(window.action_steps)
    for channel in range(actions[0].shape[1]):
        yield np.concatenate(
            [
                (action[start + steps, channel] - base[start, channel]).ravel()
                for action, base, start in zip(actions, bases, starts, strict=True)
            ]
        )
