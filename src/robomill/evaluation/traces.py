"""A policy's chunks, one after another along a recorded episode."""

from typing import NamedTuple

from robomill.evaluation.chunks import Chunks
from robomill.loading.batches import in_lots
from robomill.loading.order import fixed_draws
from robomill.loading.windows import Windows
from robomill.scoring.trial import Trial
from robomill.transforms.actions import Values

MOST_CHUNKS = 16


class Trace(NamedTuple):
    """In the robot's units."""

    truth: Values
    """The episode's rows x channels."""
    chunks: dict[int, Values]
    """By first row: steps x channels, with no padding."""


def trace(trial: Trial, episode: int, batch_size: int) -> Trace:
    samples, steps = trial.samples, trial.generator.blueprint.samples.clip.window.action_steps
    assert samples.motion
    truth, chunks = samples.motion.episode_actions(episode), {}
    for draws in in_lots(fixed_draws(end_to_end(samples.windows, episode, steps)), batch_size):
        guesses = trial.ask(draws, samples.batch(draws)).streams["actions"]
        for draw, actions in zip(draws, Chunks.of(trial, draws).restored(guesses), strict=True):
            start = samples.windows[draw.window][1]
            chunks[start] = actions[: len(truth) - start]
    return Trace(truth, chunks)


def end_to_end(windows: Windows, episode: int, steps: int) -> list[int]:
    """Windows whose chunks do not overlap. Of a long episode, those in its middle."""
    place = windows.episodes.index(episode)
    first, free, numbers = sum(windows.counts[:place]), 0, []
    for number in range(first, first + windows.counts[place]):
        if (start := windows[number][1]) >= free:
            numbers.append(number)
            free = start + steps
    return numbers[max(len(numbers) - MOST_CHUNKS, 0) // 2 :][:MOST_CHUNKS]
