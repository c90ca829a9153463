"""The text_embeddings step."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import cache
from hashlib import sha256
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from robomill.artifacts.integrity import DamagedError
from robomill.artifacts.job import Job
from robomill.artifacts.locks import lock
from robomill.artifacts.manifest import read_manifest
from robomill.artifacts.results import Results
from robomill.artifacts.spec import Spec
from robomill.artifacts.trash import was_discarded
from robomill.config.base import REPEATED, SettingName, added, derived, section, unhashed, user_key
from robomill.config.encoders import TextConfig
from robomill.steps import Step
from robomill.utils.errors import ConfigError, RobomillError

if TYPE_CHECKING:
    from robomill.data.store.prompts import Embeddings
    from robomill.models.encoders.text_encoder import TextEncoder
    from robomill.pipeline.graph import Graph
    from robomill.report.preview import Preview

log = logging.getLogger(__name__)


@section
class Settings:
    """Says how prompts are encoded, and lists those that are not the dataset's."""

    length: Annotated[int, user_key("text.length")]
    overflow: Annotated[str, user_key("text.overflow")]
    prompts: Annotated[list[str], derived("the prompts of validation.sets")]
    cleaned: Annotated[bool, derived("whether cleaning for UMT5 changes a prompt")] = added(False)
    """False in released ids, whose prompts were not cleaned."""
    cleans: Annotated[bool, REPEATED] = unhashed()


class TextEmbeddingsStep(Step):
    """Encodes each prompt that no earlier artifact of the same encoder and length has."""

    version = 1
    settings = Settings
    runs_on = "gpu"
    threads = 4
    waits_for_filter = True

    def plan(self, graph: "Graph") -> list[str]:
        if not graph.needs.embeddings:
            return []
        prompts = ["", graph.config.captions.default]
        return _plan_prompts(graph, "text_embeddings", prompts, graph["captions"])

    def plan_negative(self, graph: "Graph") -> list[str]:
        """Plans the negative prompt by itself, so that trying another one does not retrain."""
        sampling = graph.config.sampling
        if sampling.guidance == 1:
            return []
        if not graph.config.train.text_dropout and graph.start.kind == "random":
            graph.notes.append(
                "With train.text_dropout=0 the model never learns to do without its prompt, "
                f"which sampling.guidance={sampling.guidance:g} relies on."
            )
        return _plan_prompts(graph, "text_embeddings-negative", [sampling.negative_prompt], [])

    def plan_validation(self, graph: "Graph") -> list[str]:
        """Plans the prompts of `validation.sets`, which are not part of a run's id."""
        if not graph.needs.embeddings:
            return []
        prompts = sorted({s.prompt for s in graph.validation_sets.values() if s.prompt is not None})
        return _plan_prompts(graph, "text_embeddings-validation", prompts, []) if prompts else []

    def run(self, job: Job) -> None:
        from robomill.data.language.prompts import cleaned_for_wan
        from robomill.data.store.prompts import Captions, write_embeddings

        settings = job.settings(Settings)
        length = settings.length
        prompts = sorted(Captions(job.inputs("captions")).prompts | set(settings.prompts))

        @cache
        def encoder() -> "TextEncoder":
            from robomill.models.encoders.text_encoder import TextEncoder  # slow, often not needed

            return TextEncoder(job.input("encoder"), length)

        with ExitStack() as locks:
            known = {prompt: held for held in _earlier(job, locks) for prompt in held.tokens}
            # What is encoded for each prompt.
            texts = {p: cleaned_for_wan(p) if settings.cleans else p for p in prompts}
            tokens = {
                p: known[text].tokens[text] if text in known else encoder().count_tokens(text)
                for p, text in texts.items()
            }
            _check_lengths(tokens, length, settings.overflow)
            embedded = (
                (text, tokens[p], known[text][text] if text in known else encoder().encode(text))
                for p, text in texts.items()
            )
            write_embeddings(job.out, tokens, _told_apart(embedded, length))
        new = sum(text not in known for text in texts.values())
        log.info(f"{len(prompts)} prompts, {new} of them newly encoded")

    def preview(self, job: Job, preview: "Preview") -> None:
        from robomill.data.store.prompts import Embeddings

        stored = Embeddings(job.out)
        preview.facts |= {"prompts": len(stored.tokens), "length": stored.length}
        preview.facts["channels"] = stored.channels
        preview.tables["prompts"] = [
            {"tokens": tokens, "cut": tokens > stored.length, "prompt": prompt}
            for prompt, tokens in stored.tokens.items()
        ]

    def name_setting(self, spec: Spec, path: str, use: str) -> SettingName:
        if path == "prompts" and "validation" not in use:
            return user_key(
                "captions.default" if self.purpose(spec) else "sampling.negative_prompt"
            )
        return super().name_setting(spec, path, use)

    def comparable(self, config: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
        *first, last = config["prompts"]
        return config | {"prompts": last} if first == other["prompts"][:-1] else config

    def purpose(self, spec: Spec) -> object:
        return "captions" in spec.inputs


def _told_apart(
    embedded: Iterable[tuple[str, int, NDArray[np.float16]]], length: int
) -> Iterator[NDArray[np.float16]]:
    """Yields the embeddings, and raises if prompts with different words got the same one.

    That happens where the tokenizer does not know their script. Each item is a prompt, its number
    of tokens and its embedding.
    """
    first_with: dict[bytes, str] = {}
    for prompt, tokens, embedding in embedded:
        if tokens <= length:  # text.overflow decides on the prompts that are cut
            other = first_with.setdefault(sha256(embedding[:tokens].tobytes()).digest(), prompt)
            if _letters(other) != _letters(prompt):
                raise ConfigError(
                    f"The tokenizer of text.encoder cannot spell {prompt[:200]!r} or "
                    f"{other[:200]!r}, so the model could not tell them apart. Set "
                    "text.encoder.source to a multilingual encoder, such as google/umt5-small, "
                    "or model.text=false to train without text."
                )
        yield embedding


def _letters(prompt: str) -> str:
    return "".join(filter(str.isalnum, normalize("NFKC", prompt)))


def _earlier(job: Job, locks: ExitStack) -> "Iterator[Embeddings]":
    from robomill.data.store.prompts import Embeddings, encoding_of

    results = job.results
    if was_discarded(results, job.spec.id):  # a forced step must recompute everything
        return
    for artifact in results.artifacts(job.spec.step):
        if not results.is_finished(artifact):
            continue
        folder = results.folder(artifact)
        with suppress(RobomillError):  # skipping a busy or damaged one only costs time
            locks.enter_context(lock(folder, shared=True, wait=False))
            results.verify(artifact)
            if encoding_of(read_manifest(folder).spec) == encoding_of(job.spec):
                yield Embeddings(folder)


def _check_lengths(tokens: dict[str, int], length: int, overflow: str) -> None:
    long = [prompt for prompt, count in tokens.items() if count > length]
    if not long:
        return
    longest = max(long, key=tokens.__getitem__)
    message = (
        f"{len(long)} prompts are over text.length={length} tokens; "
        f"the longest has {tokens[longest]}: {longest[:200]!r}."
    )
    if overflow == "error":
        raise ConfigError(f"{message} Raise it, or set text.overflow=truncate.")
    log.warning(f"{message} They are cut.")


def _plan_prompts(graph: "Graph", link: str, prompts: list[str], captions: list[str]) -> list[str]:
    text = graph.config.text
    encoder = graph.pin("text.encoder", text.encoder)
    # Wan's encoder is UMT5, whose original file comes without a config.
    cleans = encoder.config is None or encoder.config.get("model_type") == "umt5"
    settings = Settings(
        length=text.length,
        overflow=graph.hashed.text.overflow,
        prompts=prompts,
        cleaned=cleans and _cleaning_matters(graph, prompts, with_dataset=bool(captions)),
        cleans=cleans,
    )
    label, inputs = (
        f"{encoder.label}-{text.length}",
        {"encoder": encoder.fetch, "captions": captions},
    )
    embeddings = graph.add(link, label, settings, inputs, unhashed={"overflow": text.overflow})
    _require_uncut_prompts(graph.results, embeddings[0], text)
    return embeddings


def _cleaning_matters(graph: "Graph", prompts: list[str], *, with_dataset: bool) -> bool:
    from robomill.data.language.prompts import cleaned_for_wan

    if with_dataset:
        if graph.config.captions.describe != "none":  # the VLM's captions are not known yet
            return True
        texts = map(graph.visible_texts, graph.sources.values())
        prompts = [*prompts, graph.config.captions.template, *chain(*texts)]
    return any(cleaned_for_wan(prompt) != prompt for prompt in prompts)


def _require_uncut_prompts(results: Results, embeddings: str, text: TextConfig) -> None:
    """Applies `text.overflow=error` to finished embeddings, which may have been made without it."""
    from robomill.data.store.staged import read_table

    if text.overflow != "error" or not results.is_finished(embeddings):
        return
    folder, counts = results.folder(embeddings), []
    # The job that reads a damaged artifact reports it.
    with suppress(DamagedError, FileNotFoundError, ValueError):
        if read_manifest(folder).spec.config["overflow"] == "truncate":
            counts = read_table(folder / "prompts.parquet")["tokens"].to_pylist()
    if long := [count for count in counts if count > text.length]:
        raise ConfigError(
            f"{len(long)} prompts are over text.length={text.length} tokens; the longest has "
            f"{max(long)}. Raise it, or set text.overflow=truncate."
        )
