"""Looks up the prompts that a trained model can be given, and embeds new ones."""

import logging
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from robomill.artifacts.job import Job
from robomill.config.export import PinnedFiles, TextSettings
from robomill.config.language import PromptConfig
from robomill.config.step_settings import HubFiles, LocalFiles, S3Files, file_names
from robomill.data.io.fingerprint import fingerprint
from robomill.data.language.prompts import (
    TASK,
    cleaned_for_wan,
    holds_template,
    prompt_for,
    task_in,
)
from robomill.data.remote.downloads import from_hub, from_s3
from robomill.data.store.prompts import Captions, Embeddings
from robomill.utils.errors import RobomillError, format_list

if TYPE_CHECKING:
    from robomill.models.encoders.text_encoder import TextEncoder

log = logging.getLogger(__name__)

Embedder = Callable[[str], NDArray[np.float16]]
REMEMBERED = 32  # embeddings, of 4 MB each at UMT5's size
ENCODER_SHARE = 0.25  # of the GPU's free memory; the rest is for predicting
LONGEST_PROMPT = 100_000  # characters
TOLERANCE = 5e-3  # relative to an embedding's norm; rounding to float16 changes it by under 5e-4
KEY = "text.encoder"


class Prompts:
    """Turns tasks into prompts as training did, for a model that reads any text."""

    def __init__(self, config: PromptConfig, known: Iterable[str]) -> None:
        self.config = config
        self.known = list(known)
        """The dataset's prompts."""

    @property
    def tasks(self) -> list[str]:
        """Returns the dataset's task texts, without the template."""
        return [task_in(p, self.config) for p in self.known if p not in ("", self.config.default)]

    def prompt_for(self, task: str) -> str:
        """Returns the prompt that training would have made from this task."""
        if self._repeats_template and holds_template(task, self.config):
            return self.config.template.replace(TASK, task.strip())
        return prompt_for(task, self.config)

    @cached_property
    def _repeats_template(self) -> bool:
        """Detects a first-release model that got the template twice because its tasks held it."""
        return any(holds_template(task, self.config) for task in self.tasks)


class EmbeddedPrompts(Prompts):
    """Maps a task to its prompt's embedding. Without `embed_new`, it must be a cached one."""

    def __init__(
        self,
        config: PromptConfig,
        dataset: Path,
        of_sets: Path | None = None,
        embed_new: Embedder | None = None,
    ) -> None:
        self._dataset = Embeddings(dataset)
        self._of_sets = Embeddings(of_sets) if of_sets else None
        self._embed_new = embed_new
        super().__init__(config, self._dataset.tokens)

    def __getitem__(self, task: str) -> NDArray[np.float16]:
        prompt = self.prompt_for(task)
        if prompt not in self._dataset.tokens:
            if self._of_sets and task in self._of_sets.tokens:  # these get no template
                return self._of_sets[task]
            if self._embed_new:
                return self._embed_new(prompt)
        return self._dataset[prompt]


def open_prompts(job: Job) -> Prompts | None:
    """Returns the prompts in a job's inputs, or None for a model without text."""
    if job.has("text_embeddings"):
        return EmbeddedPrompts(job.config("captions", PromptConfig), job.input("text_embeddings"))
    if job.has("tokenizer"):
        known = sorted(Captions(job.inputs("captions")).prompts)
        return Prompts(job.config("captions", PromptConfig), known)
    return None


class NewPrompts:
    """Embeds prompts that are not cached. The text encoder is loaded on first use, and kept."""

    def __init__(
        self, settings: TextSettings, cached: Path, copy: Path | None, device: torch.device
    ) -> None:
        """`copy` is a folder with the encoder, which overrides the location in `settings`."""
        self._settings = settings
        self._cached = Embeddings(cached)
        self._copy = copy
        self._device = device
        self._encoder: TextEncoder | None = None
        self._lock = Lock()
        self._remembering = lru_cache(REMEMBERED)(self._encode)

    def __call__(self, prompt: str) -> NDArray[np.float16]:
        if len(prompt) > LONGEST_PROMPT:
            raise RobomillError(
                f"The prompt has {len(prompt):,} characters, and the limit is {LONGEST_PROMPT:,}."
            )
        if prompt.encode(errors="replace").decode() != prompt:
            raise RobomillError(f"The prompt {prompt[:200]!r} is not valid Unicode.")
        with self._lock:  # a tokenizer serves one thread at a time
            return self._remembering(self._as_encoded(prompt))

    def _as_encoded(self, prompt: str) -> str:
        return cleaned_for_wan(prompt) if self._settings.cleans else prompt

    def _encode(self, prompt: str) -> NDArray[np.float16]:
        try:
            encoder = self._encoder = self._encoder or self._load()
        except (RobomillError, OSError) as error:
            raise RobomillError(
                f"The export has no embedding of the prompt {prompt[:200]!r}, and so needs its "
                f"text encoder. {error} To name a copy: robomill.load(..., text_encoder=FOLDER)"
            ) from None
        if words := encoder.unspelled_words(prompt):
            raise RobomillError(
                f"The model's tokenizer cannot spell {format_list(map(repr, words))} in the prompt "
                f"{prompt[:200]!r}. Write it in the language of the training prompts."
            )
        tokens, length = encoder.count_tokens(prompt), self._settings.length
        if tokens > length:
            message = f"{prompt[:200]!r} has {tokens} tokens, and the model reads {length}."
            if self._settings.overflow == "error":
                raise RobomillError(f"{message} Shorten it.")
            log.warning(f"{message} It is cut.")
        return encoder.encode(prompt)

    def _load(self) -> "TextEncoder":
        from robomill.models.encoders.text_encoder import TextEncoder  # slow, and often not needed

        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            gather(self._settings.encoder, self._copy, Path(folder))
            encoder = TextEncoder(Path(folder), self._settings.length, self._device, ENCODER_SHARE)
        probe = max(self._cached.tokens, key=self._cached.tokens.__getitem__)
        if not are_alike(encoder.encode(self._as_encoded(probe)), self._cached[probe]):
            raise RobomillError(
                f"{self._copy or 'The one that it names'} is not the encoder of training: "
                f"it gives another embedding of {probe[:200]!r}."
            )
        return encoder


def are_alike(found: NDArray[np.float16], trained: NDArray[np.float16]) -> bool:
    """Returns whether two embeddings of a prompt are near enough to be from one encoder."""
    expected = trained.astype(np.float64)
    if found.shape != expected.shape:
        return False
    return bool(np.linalg.norm(found - expected) <= TOLERANCE * np.linalg.norm(expected))


def gather(files: PinnedFiles, copy: Path | None, out: Path) -> None:
    """Collects the text encoder's files in `out`, from `copy` or else the export's source.

    Local files are linked, not copied.
    """
    names = file_names(files)
    if strays := [n for n in names if n.startswith("/") or ".." in PurePosixPath(n).parts]:
        raise RobomillError(
            f"The export names {format_list(strays)}, outside its text encoder's source."
        )
    if copy:
        _link(_in_folder(files, copy), out)
    elif isinstance(files, HubFiles):
        _link(from_hub(KEY, files), out)
    elif isinstance(files, LocalFiles) and files.root:
        _link(_in_folder(files, Path(files.root)), out)
    elif isinstance(files, S3Files) and files.bucket:
        from_s3(KEY, files, lambda name: out / Path(name).name)
    else:
        raise RobomillError(f"The export does not say where its files are: {format_list(names)}.")


def _link(paths: list[Path], out: Path) -> None:
    for path in paths:
        (out / path.name).symlink_to(path.absolute())


def _in_folder(files: PinnedFiles, folder: Path) -> list[Path]:
    """Finds the files in a folder that is laid out like the source, or flat like a download."""
    paths = {
        name: folder / (name if (folder / name).exists() else Path(name).name)
        for name in file_names(files)
    }
    if missing := [name for name, path in paths.items() if not path.is_file()]:
        raise RobomillError(f"{folder} has no {format_list(missing)}.")
    pinned = files.fingerprints if isinstance(files, LocalFiles) else {}
    if changed := [name for name in pinned if fingerprint(paths[name]) != pinned[name]]:
        raise RobomillError(f"{folder} has another {format_list(changed)} than training had.")
    return list(paths.values())
