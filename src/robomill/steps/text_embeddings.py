"""Encodes each prompt that no earlier artifact of the same encoder and length has."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import cache
from typing import TYPE_CHECKING

from robomill.artifacts.job import Job
from robomill.artifacts.locks import lock
from robomill.artifacts.manifest import read_manifest
from robomill.artifacts.spec import Spec
from robomill.artifacts.trash import was_discarded
from robomill.errors import ConfigError, RobomillError
from robomill.store.prompts import Captions, Embeddings, write_embeddings

if TYPE_CHECKING:
    from robomill.features.text_encoder import TextEncoder


def run(job: Job) -> None:
    length = job.config("length", int)
    prompts = sorted(Captions(job.inputs("captions")).prompts | set(job.spec.config["prompts"]))

    @cache
    def encoder() -> "TextEncoder":
        from robomill.features.text_encoder import TextEncoder  # slow, and often not needed

        return TextEncoder(job.input("encoder"), length)

    with ExitStack() as locks:
        known = {prompt: held for held in _earlier(job, locks) for prompt in held.tokens}
        tokens = {
            p: known[p].tokens[p] if p in known else encoder().count_tokens(p) for p in prompts
        }
        _check_lengths(tokens, length, job.config("overflow", str))
        embeddings = (known[p][p] if p in known else encoder().encode(p) for p in prompts)
        write_embeddings(job.out, tokens, embeddings)
    print(f"{len(prompts)} prompts, {len(set(prompts) - set(known))} of them newly encoded")


def _earlier(job: Job, locks: ExitStack) -> Iterator[Embeddings]:
    results = job.results
    if was_discarded(results, job.spec.id):  # whoever forces the step wants it computed
        return
    for artifact in results.artifacts(job.spec.step):
        if not results.is_finished(artifact):
            continue
        folder = results.folder(artifact)
        with suppress(RobomillError):  # one that is busy or damaged only costs the time it saves
            locks.enter_context(lock(folder, shared=True, wait=False))
            results.verify(artifact)
            if _encoding(read_manifest(folder).spec) == _encoding(job.spec):
                yield Embeddings(folder)


def _encoding(spec: Spec) -> tuple[object, ...]:
    return spec.version, spec.inputs["encoder"], spec.config["length"]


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
    print(f"Warning: {message} They are cut.")
