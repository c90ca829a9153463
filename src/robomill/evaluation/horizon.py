"""Measures a model's error at each frame of long rollouts, beside the baselines."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robomill.config.evaluation import ValidationSet
from robomill.data.dataset import WindowDataset
from robomill.data.inputs import PreparedInputs
from robomill.data.loader import batched
from robomill.data.sampler import SampleIndex, fixed_draws
from robomill.data.store.verdicts import Split
from robomill.data.windows import Windows, spread
from robomill.envs.vector import noise_seed
from robomill.evaluation.baselines import deranged
from robomill.evaluation.metrics import psnr, squared_error, ssim
from robomill.evaluation.videos import Panel, Scene, shrunk
from robomill.inference.pipeline import InferencePipeline
from robomill.utils.errors import ConfigError

FILMED = ("truth", "model", "restarted")
Videos = dict[str, Tensor]
"""(B, V, T, H, W, 3), by method."""


class LongClips:
    """Stretches of episodes with `frames` frames after the conditioning frames."""

    def __init__(
        self, inputs: PreparedInputs, pipeline: InferencePipeline, split: Split, frames: int
    ) -> None:
        self._pipeline, self._frames = pipeline, frames
        blueprint = pipeline.blueprint
        self._window = window = blueprint.samples.clip.window
        episodes = inputs.episodes(split)
        long = replace(window, frames=window.given + frames, stride=1, pad=False)
        self._clips = Windows(episodes, long)
        if not len(self._clips):
            most = (max(map(len, episodes.values())) - 1) // window.frame_step + 1 - window.given
            raise ConfigError(
                f"horizon.frames={frames}: the longest {split} episode has only {most} after the "
                "given ones."
            )
        # A clip's last window may reach past its episode, with frames that are not scored.
        clip = replace(blueprint.samples.clip, window=replace(window, stride=1, pad=True))
        padded = replace(blueprint, samples=replace(blueprint.samples, clip=clip))
        self._samples = WindowDataset(inputs, padded, split, ValidationSet(), pixels=True)
        windows = self._samples.windows
        firsts = zip(windows.episodes, accumulate(windows.counts, initial=0), strict=False)
        self._numbers = {episode: first - episodes[episode].start for episode, first in firsts}
        """Added to a row, they give the number of the window that starts there."""

    def score(self, count: int, filmed: int, batch_size: int) -> tuple[dict[str, Any], list[Scene]]:
        """Returns per-frame metrics over `count` evenly spread clips, and `filmed` scenes."""
        draws, given = fixed_draws(self._clips.spread(count)), self._window.given
        windows = -(-self._frames // (self._window.frames - given))
        self._pipeline.expect(len(draws) * (2 * windows - 1))  # `model` and `restarted`
        shown = {draws[place] for place in spread(len(draws), filmed)}
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, self._frames).double())
        films: dict[SampleIndex, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        lots = zip(batched(draws, batch_size), batched(deranged(draws), batch_size), strict=True)
        for own, others in lots:
            for first, videos in self._roll_out(own, others if len(draws) > 1 else None):
                for maker in [maker for maker in videos if maker != "truth"]:
                    frames = zip(videos[maker].unbind(2), videos["truth"].unbind(2), strict=True)
                    for at, pair in enumerate(list(frames)[given:], first):
                        sums[maker][:, at] += _sums(*pair)
                for row, draw in enumerate(own):
                    for maker in FILMED if draw in shown else ():
                        films[draw][maker].append(shrunk(videos[maker][row, :, first and given :]))
        pictures = len(draws) * len(self._pipeline.blueprint.samples.clip.cameras)
        means = {maker: (values / pictures).tolist() for maker, values in sums.items()}
        figures = {
            "episodes": len({self._clips[draw.window][0] for draw in draws}),
            "clips": len(draws),
            "psnr": {maker: list(map(psnr, errors)) for maker, (errors, _) in means.items()},
            "ssim": {maker: indices for maker, (_, indices) in means.items()},
        }
        return figures, [self._scene(draw, film) for draw, film in films.items()]

    def _roll_out(
        self, draws: Sequence[SampleIndex], others: Sequence[SampleIndex] | None
    ) -> Iterator[tuple[int, Videos]]:
        """Yields each window's offset in the clip, and its videos with conditioning frames.

        model             fed its own frames
        restarted         fed the true ones at every window, so that no error adds up
        shuffled_actions  fed its own frames and another clip's actions
        repeat_last       the last conditioning frame of the clip
        codec             the truth, encoded and decoded
        """
        pipeline, given = self._pipeline, self._window.given
        new, pasts = self._window.frames - given, Videos()
        takes_actions = "actions" in pipeline.roles and pipeline.roles["actions"].given
        for number, first in enumerate(range(0, self._frames, new)):
            batch = self._batch(draws, first, number)
            truth = batch["video"] = batch["video"].to(pipeline.device)
            if not number:
                still = truth[:, :, given - 1 : given].expand_as(truth)
            asked = {"model": batch}
            if others and takes_actions:
                actions = self._batch(others, first, number)["actions"]
                asked["shuffled_actions"] = batch | {"actions": actions}
            videos = {"truth": truth}
            for maker, own in asked.items():
                past = pasts.get(maker, truth[:, :, :given])
                fed = own | {"video": torch.cat([past, truth[:, :, given:]], dim=2)}
                videos[maker] = pipeline(fed)["video"]
                pasts[maker] = videos[maker][:, :, new:]
            videos["restarted"] = pipeline(batch)["video"] if number else videos["model"]
            videos |= {"repeat_last": still, "codec": pipeline.reconstructed(truth)}
            end = given + min(new, self._frames - first)
            yield first, {maker: video[:, :, :end] for maker, video in videos.items()}

    def _batch(self, draws: Sequence[SampleIndex], first: int, number: int) -> dict[str, Tensor]:
        """Reads each clip's window at `first`, with noise seeds as in `AutoregressiveRollout`."""
        windows = []
        for draw in draws:
            episode, start = self._clips[draw.window]
            window = self._numbers[episode] + start + first * self._window.frame_step
            windows.append(
                SampleIndex(window, noise_seed(draw.seed, number) if number else draw.seed)
            )
        return self._samples.batch(windows)

    def _scene(self, draw: SampleIndex, film: dict[str, list[Any]]) -> Scene:
        episode, start = self._clips[draw.window]
        panels = []
        for maker, parts in film.items():
            pictures = np.concatenate(parts, axis=1)
            given = np.arange(pictures.shape[1]) < self._window.given
            panels.append(Panel(maker, pictures, np.tile(given, (len(pictures), 1))))
        return Scene(
            name=f"episode-{episode}-frame-{start}",
            prompt=None,
            cameras=self._pipeline.blueprint.of(
                self._samples.source_of[episode]
            ).samples.clip.cameras,
            panels=panels,
            actions={},
            actions_given=False,
            words={"episode": episode, "start": start},
        )


def _sums(guess: Tensor, truth: Tensor) -> Tensor:
    """Returns the squared error and SSIM of one frame, summed over clips and views."""
    guess, truth = guess.flatten(0, 1) / 255, truth.flatten(0, 1) / 255
    return torch.stack([squared_error(guess, truth).double().sum(), ssim(guess, truth).sum()]).cpu()
