"""The training dataset, which reads the windows of one split into batches."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from functools import partial
from itertools import accumulate, chain
from typing import Any, Literal

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from robomill.config.augment import MirrorConfig
from robomill.config.evaluation import ValidationSet
from robomill.config.language import Kind
from robomill.config.model import Blueprint
from robomill.config.samples import SampleConfig
from robomill.config.training import MOST_AUTO_BYTES, MOST_MEMORY
from robomill.data.curation.selection import mismatches
from robomill.data.episode import CALIBRATION
from robomill.data.inputs import PreparedInputs
from robomill.data.language.samples import LanguageReader
from robomill.data.language.tokens import TextSpan
from robomill.data.sampler import SampleIndex
from robomill.data.store.frames import Clip, FrameStore, StoredFrames, StoredLatents
from robomill.data.store.prompts import Captions, Embeddings
from robomill.data.store.staged import Staged
from robomill.data.store.verdicts import Split
from robomill.data.transforms.images import rays
from robomill.data.transforms.sample import SampleTransform
from robomill.data.windows import ActionStateReader, Window, Windows, spread
from robomill.utils.errors import ConfigError, RobomillError, SourceError

MOST_TEXT_BYTES = 64 * 2**20  # of embeddings that are kept on the device with the frames


class FrameNumbers:
    """Numbers the frames that are kept on the device, which dataloader workers must not use."""

    def __init__(self, rows: Mapping[int, int]) -> None:
        """Takes the number of rows in each episode."""
        self.rows = rows
        self._firsts = dict(zip(rows, accumulate(rows.values(), initial=0), strict=False))

    def batch(self, clips: Sequence[Clip]) -> NDArray[np.int64]:
        """Returns each frame's index (B, T) in the concatenation of all episodes."""
        return np.array([np.add(rows, self._firsts[episode]) for episode, rows in clips])


class ResidentFrames:
    """Holds all of a split's frames in the training device's memory, as uint8."""

    def __init__(
        self,
        stores: Mapping[str, FrameStore],
        numbers: FrameNumbers,
        device: torch.device,
        texts: Sequence[NDArray[np.float16]] = (),
    ) -> None:
        """Copies the frames to `device`, and `texts`, the embeddings that `text_numbers` index.

        `stores` maps a batch key to its frame store.
        """
        self._texts = torch.from_numpy(np.stack(texts)).to(device) if texts else None
        total, pictures = sum(numbers.rows.values()), _first_pictures(stores, numbers.rows)
        _require_room(_bytes_of(pictures, numbers.rows), device)
        self._frames = {
            key: torch.empty(total, *each.shape, dtype=torch.uint8, device=device)
            for key, each in pictures.items()
        }
        for key, store in stores.items():
            places = self._frames[key].split(list(numbers.rows.values()))
            for episode, place in zip(numbers.rows, places, strict=True):
                place.copy_(torch.from_numpy(store.read(episode, range(len(place)))).movedim(0, 1))

    def fill(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """Returns the batch with frames (B, V, T, H, W, 3) in place of `frame_numbers` (B, T)."""
        batch = dict(batch)
        numbers = batch.pop("frame_numbers")
        if self._texts is not None:
            batch["text"] = self._texts[batch.pop("text_numbers")]
        return batch | {key: held[numbers].movedim(2, 1) for key, held in self._frames.items()}


def _first_pictures(
    stores: Mapping[str, FrameStore], rows: Mapping[int, int]
) -> dict[str, NDArray[np.uint8]]:
    return {key: store.read(next(iter(rows)), [0])[:, 0] for key, store in stores.items()}


def _bytes_of(pictures: Mapping[str, NDArray[np.uint8]], rows: Mapping[int, int]) -> int:
    return sum(rows.values()) * sum(each.nbytes for each in pictures.values())


def _free_bytes(device: torch.device) -> int:
    on_gpu = device.type == "cuda"
    return int(torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available)


def _require_room(need: int, device: torch.device) -> None:
    if need > MOST_MEMORY * (free := _free_bytes(device)):
        raise ConfigError(
            f"train.resident_frames=true: the frames take {need / 2**30:.1f} GiB, over half of "
            f"the {free / 2**30:.1f} GiB that are free on {device}. Set it to auto or false."
        )


class WindowDataset:
    """Reads one split's windows into batches. A failed read raises; no sample is substituted."""

    def __init__(
        self,
        inputs: PreparedInputs,
        blueprint: Blueprint,
        split: Split,
        chosen: ValidationSet | None = None,
        *,
        pixels: bool = False,
        dropped_text: Literal["empty", "zeros"] = "empty",
        mirror: MirrorConfig | None = None,
    ) -> None:
        """Opens one split of the prepared data.

        `chosen` narrows it to a validation set, whose batches have no language tokens. With
        `pixels`, frames are read even if latents are cached. `mirror` is applied here to actions
        and states; the train step flips the images.
        """
        self._is_asked = chosen is not None
        config, chosen = blueprint.samples, chosen or ValidationSet()
        clip = config.clip
        staged = Staged(inputs.stage, inputs.orders)
        staged.require_no_machine_faults()
        self._kept = kept = inputs.episodes(split)
        episodes = {episode: kept[episode] for episode in _narrowed(list(kept), chosen, staged)}
        first_only = chosen.windows == "first"
        self._windows_of = partial(Windows, config=clip.window, first_only=first_only)
        self.windows = self._windows_of(episodes)
        self.sources = staged.by_source(episodes)
        """The episodes of each source that has any in this split."""
        self.source_of = staged.datasets
        self._clip = clip
        self.rows = {episode: staged.frames[episode] for episode in episodes}
        is_cached = inputs.latents and not pixels
        self._latents = _open_latents(inputs, staged, config) if is_cached else {}
        self._frames = {} if is_cached else _open_pixels(inputs, staged, config)
        self._numbers: FrameNumbers | None = None
        self._text_numbers: dict[str | None, int] = {}
        self._calibrations = [
            staged.column(CALIBRATION.format(camera=camera), episodes)
            for camera in (clip.cameras if config.rays else [])
        ]
        self._motions = {
            source: ActionStateReader(staged, own, blueprint, source, kept)
            for source, own in self.sources.items()
            if config.actions
        }
        self._masks = {source: SampleTransform(blueprint, source).masks for source in self.sources}
        self._mirror = mirror
        self._captions = Captions(inputs.captions) if inputs.captions else None
        self._prompt = chosen.prompt
        self.language = None
        if config.language:
            assert inputs.tokenizer
            self.language = LanguageReader(blueprint, inputs.tokenizer, staged)
        elif self._captions:
            assert inputs.text_embeddings
            self._embeddings = own = Embeddings(inputs.text_embeddings)
            if chosen.prompt is not None:
                assert inputs.validation_prompts
                self._embeddings = Embeddings(inputs.validation_prompts)
            self._no_text = own[""] if dropped_text == "empty" else np.zeros_like(own[""])

    @property
    def motion(self) -> ActionStateReader | None:
        """The action and state reader, or None with no actions or several sources (units vary)."""
        return next(iter(self._motions.values())) if len(self._motions) == 1 else None

    def only(self, source: str) -> "WindowDataset":
        """Returns a shallow copy that has only the windows of one source."""
        part = copy(self)
        part.sources = {source: self.sources[source]}
        part.windows = self._windows_of({e: self._kept[e] for e in self.sources[source]})
        part._motions = {name: own for name, own in self._motions.items() if name == source}
        return part

    def without_pictures(self) -> "WindowDataset":
        """Returns a shallow copy whose batches have neither frames nor latents."""
        part = copy(self)
        part._frames, part._latents, part._numbers = {}, {}, None
        return part

    def prompt(self, episode: int, start: int) -> str | None:
        """Returns a window's prompt, or None if the model takes no text."""
        if self._captions and self._prompt is None:
            return self._captions.at(episode, start)
        return self._prompt

    def wording(self, draw: SampleIndex, batch: dict[str, Tensor]) -> dict[str, Any]:
        """Returns a training sample's text as JSON data. `batch` holds only that sample."""
        window = self.windows[draw.window]
        task = "" if draw.drops_text else self.prompt(*window) or ""
        if not self.language:
            return {"spans": [TextSpan(task)]}
        state = batch["state"][0].numpy() if "state" in batch else None
        codes = int((batch["kinds"] == Kind.CODE).sum())
        return self.language.script(window, task, state, draw.seed)._asdict() | {"codes": codes}

    def frames_fit(self, device: torch.device) -> bool:
        """Returns whether there are frames that `train.resident_frames=auto` holds on `device`."""
        try:
            need = _bytes_of(_first_pictures(self._frames, self.rows), self.rows)
        except OSError as error:
            raise SourceError(str(error)) from None
        return 0 < need <= min(MOST_AUTO_BYTES, MOST_MEMORY * _free_bytes(device))

    def move_frames(self, device: torch.device, *, with_texts: bool = False) -> ResidentFrames:
        """Copies all frames to `device`. Later batches hold `frame_numbers` in their place.

        `with_texts` does the same for the prompts' embeddings, if they are few.
        """
        self._numbers = FrameNumbers(self.rows)
        if with_texts and self._captions and not self.language:
            prompts = [None, *self._embeddings.tokens]
            if len(prompts) * self._no_text.nbytes <= MOST_TEXT_BYTES:
                self._text_numbers = {prompt: number for number, prompt in enumerate(prompts)}
        try:
            texts = [self._embedding(prompt) for prompt in self._text_numbers]
            return ResidentFrames(self._frames, self._numbers, device, texts)
        except OSError as error:
            raise SourceError(str(error)) from None

    def batch(self, draws: Sequence[SampleIndex]) -> dict[str, Tensor]:
        """Reads and collates the samples, with the keys of `robomill.models.base.Batch`.

        Frames that are not yet encoded come as `video` in place of `latents`, and as
        `control_video` in place of `control`.
        """
        try:
            return self._read(draws)
        except (RobomillError, OSError) as error:
            raise SourceError(str(error)) from None

    def _read(self, draws: Sequence[SampleIndex]) -> dict[str, Tensor]:
        windows = [self.windows[draw.window] for draw in draws]
        clips = [(episode, self.windows.frame_rows(episode, start)) for episode, start in windows]
        batch = {"seed": np.array([draw.seed for draw in draws])}
        if self._clip.window.pad:
            batch["length"] = np.array([self.windows.length(*window) for window in windows])
        for key, latents in self._latents.items():
            batch[key] = np.stack([latents.read(*window) for window in windows])
        if self._numbers:
            batch["frame_numbers"] = self._numbers.batch(clips)
        else:
            batch |= {key: frames.batch(clips) for key, frames in self._frames.items()}
        masks = [self._masks[self.source_of[episode]] for episode, _ in windows]
        batch |= {key: np.stack([own[key] for own in masks]) for key in masks[0]}
        if self._calibrations:
            batch["rays"] = np.stack([self._rays(*clip) for clip in clips])
        if self._motions:
            batch |= self._moves(windows, batch["seed"])
        if self.language:
            if not self._is_asked:
                tasks = [self.prompt(*window) or "" for window in windows]
                batch |= self.language.batch(windows, tasks, batch)
        elif self._captions:
            prompts = [
                None if draw.drops_text else self.prompt(*window)
                for draw, window in zip(draws, windows, strict=True)
            ]
            if self._text_numbers:
                batch["text_numbers"] = np.array([self._text_numbers[own] for own in prompts])
            else:
                texts = {prompt: self._embedding(prompt) for prompt in set(prompts)}
                batch["text"] = np.stack([texts[prompt] for prompt in prompts])
        return {key: torch.from_numpy(values) for key, values in batch.items()}

    def _embedding(self, prompt: str | None) -> NDArray[np.float16]:
        return self._no_text if prompt is None else self._embeddings[prompt]

    def _moves(self, windows: list[Window], seeds: NDArray[np.int64]) -> dict[str, NDArray[Any]]:
        places = defaultdict(list)
        for place, (episode, _) in enumerate(windows):
            places[self.source_of[episode]].append(place)
        parts = [
            self._motions[source].batch([windows[place] for place in own], seeds[own], self._mirror)
            for source, own in places.items()
        ]
        order = np.argsort(list(chain(*places.values())))
        return {key: np.concatenate([part[key] for part in parts])[order] for key in parts[0]}

    def _rays(self, episode: int, rows: list[int]) -> NDArray[np.float32]:
        return rays(np.stack([view[episode][rows] for view in self._calibrations]), self._clip)


def _narrowed(episodes: list[int], chosen: ValidationSet, staged: Staged) -> list[int]:
    if chosen.where:
        others = mismatches("A validation set's where", chosen.where, staged.attributes(episodes))
        episodes = [episode for episode in episodes if episode not in others]
    return [episodes[place] for place in spread(len(episodes), chosen.episodes or len(episodes))]


def _open_latents(
    inputs: PreparedInputs, staged: Staged, config: SampleConfig
) -> dict[str, StoredLatents]:
    """Opens the cached latents, by batch key."""
    shards = {"latents": inputs.latents, "control": inputs.control_latents}
    return {
        key: StoredLatents(staged, own, config.clip.window) for key, own in shards.items() if own
    }


def _open_pixels(
    inputs: PreparedInputs, staged: Staged, config: SampleConfig
) -> dict[str, FrameStore]:
    stores = {"video": inputs.open_frames(staged, config.clip)} if config.clip.cameras else {}
    if config.control:
        views = len(config.clip.cameras)
        stores["control_video"] = StoredFrames(staged, inputs.control_frames, views)
    return stores
