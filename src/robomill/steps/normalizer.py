"""Computes the statistics of the kept training episodes."""

from collections.abc import Iterator

import numpy as np

from robomill.artifacts.job import Job
from robomill.config.augment import Affine
from robomill.config.data import WindowConfig
from robomill.config.samples import Streams
from robomill.curate.statistics import describe
from robomill.store.selection import ABSOLUTE, episodes_of, write_stats
from robomill.store.staged import Staged
from robomill.transforms.actions import Values, origins
from robomill.transforms.mirror import reflect


def run(job: Job) -> None:
    streams, tolerance = job.config("streams", Streams), job.config("tolerance", float)
    window = job.optional("relative_window", WindowConfig)
    staged, episodes = Staged(job.inputs("stage")), episodes_of(job.input("filter"), "train")
    columns = {name: list(staged.column(name, episodes).values()) for name in streams.columns}
    reflections = job.config("reflections", dict[str, Affine | None])
    for name, role in {streams.state: "state", streams.action: "action"}.items():
        if name and (rows := reflections.get(role)):  # training sees both sides
            columns[name] += [reflect(values, rows, role) for values in columns[name]]
    channels = {name: iter(np.concatenate(values).T) for name, values in columns.items()}
    if window and streams.action and streams.state:
        actions, states = columns[streams.action], columns[streams.state]
        anchors = job.spec.config["anchors"]
        bases = [origins(state, actions[0].shape[1], anchors) for state in states]
        if streams.state == streams.action:
            channels[streams.state + ABSOLUTE] = channels[streams.state]
        channels[streams.action] = _relative_channels(actions, bases, window)
    write_stats(job.out, {name: describe(values, tolerance) for name, values in channels.items()})


def _relative_channels(
    actions: list[Values], bases: list[Values], window: WindowConfig
) -> Iterator[Values]:
    """A relative action depends on its window's start, so each counts once for each window."""
    starts = [np.array(window.starts(len(episode)))[:, None] for episode in actions]
    rows = [start + np.arange(window.action_steps) for start in starts]
    for channel in range(actions[0].shape[1]):
        yield np.concatenate(
            [
                (action[:, channel].take(own, mode="clip") - base[start, channel])[
                    own < len(action)  # padding does not count
                ]
                for action, base, start, own in zip(actions, bases, starts, rows, strict=True)
            ]
        )
