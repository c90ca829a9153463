"""Adds up what each step of a plan needs, and judges whether that fits the GPUs and the disk."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from robomill.artifacts.registry import STEP_NAMES
from robomill.artifacts.spec import Spec, is_untrained
from robomill.config.base import parse
from robomill.config.samples import ClipConfig
from robomill.config.training import MOST_MEMORY
from robomill.launch.gpu_card import GIB, Card, fp8_refusal
from robomill.pipeline.costs.advice import (
    checkpoint_advice,
    fits_card,
    least_checkpoint_bytes,
    memory_advice,
)
from robomill.pipeline.costs.dataset import DatasetFacts, recording_bytes
from robomill.pipeline.costs.disks import Disk, disks_of
from robomill.pipeline.costs.gpu_memory import MemoryEstimate, Peak, Training
from robomill.pipeline.costs.history import History
from robomill.pipeline.costs.training import TrainingJob
from robomill.pipeline.plan import Plan
from robomill.pipeline.samples import latent_bytes
from robomill.pipeline.snakemake.resources import USUAL, Request, requests_of
from robomill.utils.errors import ConfigError, format_list

log = logging.getLogger(__name__)

GB = 10**9
CONTEXT_BYTES = GIB  # of a card, which the driver and CUDA's context take before torch gets any
CACHES = {"latents": "codec.cache_latents=false", "frames": "frames.store=source"}
"""The steps that a run can do without, each with the override that drops it."""


@dataclass(frozen=True)
class StepCost:
    """Says what a step's jobs need. None is unknown."""

    step: str
    jobs: int
    to_run: int
    gpus: int
    """The GPUs of its largest job."""
    gpu_gib: float | None
    """The peak on each of them."""
    host_gib: float | None
    """The memory that its largest job asks Slurm for, on each node."""
    disk_gb: float | None
    """What the jobs to run add to the results."""
    seconds: float | None
    """The time of the jobs to run, one after another."""


class Estimate:
    """Estimates the jobs of a plan that are still to run, for GPUs like `card`."""

    def __init__(self, plan: Plan, card: Card | None) -> None:
        self._plan, self._card = plan, card
        self._facts, self._history = DatasetFacts(plan), History(plan)
        self._requests = requests_of(plan)
        self._due = plan.unfinished()
        self._jobs = {a: TrainingJob(plan, a, self._facts) for a in plan.trainings}
        self._trainings = [self._jobs[a] for a in self._due if a in self._jobs]
        self._on_gpus = [job for job in self._trainings if job.uses_gpus]
        self._peaks = {job: self._peak(job) for job in self._on_gpus}
        self._counted_files: set[tuple[int, str]] = set()
        self._bytes = {artifact: self._disk_bytes(plan.specs[artifact]) for artifact in self._due}
        self.disks = disks_of(plan.results, self._due)

    def disk_bytes(self, disk: Disk | None = None) -> float:
        """Returns what the jobs are known to add to one disk, or to all."""
        return sum(self._bytes[a] or 0 for a in (disk.artifacts if disk else self._due))

    @cached_property
    def steps(self) -> list[StepCost]:
        """A row for each step that the plan has, in the order of the DAG."""
        by_step = defaultdict(list)
        for artifact, spec in self._plan.specs.items():
            by_step[spec.step].append(artifact)
        return [self._row(step, by_step[step]) for step in STEP_NAMES if step in by_step]

    @cached_property
    def problems(self) -> list[str]:
        """Says what does not fit, and what to change."""
        found = [_precision_problem(job, self._card) for job in self._on_gpus]
        found += [*map(self._memory_problem, self._on_gpus), *map(self._disk_problem, self.disks)]
        return list(dict.fromkeys(filter(None, found)))

    @property
    def fits(self) -> bool | None:
        """Whether all fits. It is None if the card, the disk or a training's needs are unknown."""
        if self.problems:
            return False
        if self._may_overflow or any(disk.free is None for disk in self.disks):
            return None
        is_judged = self._card is not None or not self._on_gpus
        is_judged &= all(self._gpu_bytes(job.spec.id) is not None for job in self._on_gpus)
        is_judged &= all(job.disk_bytes is not None for job in self._trainings)
        return True if is_judged else None

    def notes(self) -> Iterator[str]:
        """Yields what each training's estimate assumes, or why there is none."""
        if self._may_overflow and not self.problems:
            size = format_gb(sum(self._unmeasured_frames.values()) / GB)
            yield f"The frames may not fit. They are {size} before compression."
        facts = {job.name: list(self._facts_of(job)) for job in self._trainings}
        if len(facts) > 1 and len(set(map(tuple, facts.values()))) == 1:
            facts = {"Each training": facts.popitem()[1]}
        yield from (f"{name} {fact}" for name, own in facts.items() for fact in own)

    def _facts_of(self, job: TrainingJob) -> Iterator[str]:
        """Yields the ends of sentences whose subject is the training."""
        if not job.weights:
            yield f"has an unknown size, which model.type={job.config.model.type} does not tell."
            return
        if job.steps != 0 and (count := job.new_checkpoints(job.kept)):
            size = format_gb(job.weights.checkpoint_bytes / GB)
            frozen = f", and {format_gb(job.frozen_bytes / GB)} of frozen weights once"
            added = f"{count:,} checkpoint{'s' * (count > 1)} of {size}"
            yield f"adds {added}{frozen if job.frozen_bytes else ''}."
        if peak := self._peaks.get(job):
            yield _assumptions(job, peak, self._card)

    @cached_property
    def _unmeasured_frames(self) -> Counter[str]:
        """The raw size of the frames that cannot be sampled, such as a remote dataset's, by id."""
        sizes = Counter[str]()
        for artifact, size in self._bytes.items():
            if size is None and (spec := self._plan.specs[artifact]).step == "frames":
                frame = spec.config["size"]["height"] * spec.config["size"]["width"] * 3
                rows = self._facts.rows(spec.inputs["stage"]) or 0
                sizes[artifact] = rows * len(spec.config["cameras"]) * frame
        return sizes

    @property
    def _may_overflow(self) -> bool:
        raw = self._unmeasured_frames
        return any(
            self.disk_bytes(disk) + sum(raw[artifact] for artifact in disk.artifacts) > disk.free
            for disk in self.disks
            if disk.free is not None
        )

    def _row(self, step: str, artifacts: list[str]) -> StepCost:
        due = [artifact for artifact in artifacts if artifact in self._bytes]
        requests = [self._request(artifact) for artifact in due or artifacts]
        memory = [own.resources.get("mem_mb", USUAL["mem_mb"]) for own in requests if own]
        gpu_bytes = [self._gpu_bytes(artifact) for artifact in due]
        return StepCost(
            step=step,
            jobs=len(artifacts),
            to_run=len(due),
            gpus=max(map(_gpus, requests)),
            gpu_gib=None if None in gpu_bytes else max(filter(None, gpu_bytes), default=0) / GIB,
            host_gib=max(map(int, memory)) / 1024 if memory else None,
            disk_gb=_total((self._bytes[artifact] for artifact in due), GB),
            seconds=_total(map(self._seconds, due)),
        )

    def _request(self, artifact: str) -> Request | None:
        return self._requests.get(artifact) or self._requests.get(artifact.partition("/")[0])

    def _peak(self, job: TrainingJob) -> Peak | None:
        available = max(self._card.bytes - CONTEXT_BYTES, 0) if self._card else None
        training = _with_frames(job, self._card)
        return MemoryEstimate(training, available).peak() if training else None

    def _gpu_bytes(self, artifact: str) -> float | None:
        if not (job := self._jobs.get(artifact)):
            return None if _gpus(self._request(artifact)) else 0
        if not job.uses_gpus:
            return 0
        peak = self._peaks[job]
        return peak.bytes if peak and job.resident_bytes is not None else None

    def _seconds(self, artifact: str) -> float | None:
        spec, job = self._plan.specs[artifact], self._jobs.get(artifact)
        if job and not is_untrained(artifact):
            return job.steps and self._history.training_seconds(spec, job.steps)
        measured = self._history.measured(spec)
        return measured.seconds if measured else None

    def _disk_bytes(self, spec: Spec) -> float | None:
        """Computes an artifact's size where that is possible, or else takes an earlier one's."""
        size: float | None = None
        match spec.step:
            case "train":
                return self._jobs[spec.id].disk_bytes if spec.id in self._jobs else None
            case "fetch":
                size = self._download_bytes(spec)
            case "record":
                size = recording_bytes(spec)
            case "frames" if not self._history.measured(spec):
                rows = self._facts.rows(spec.inputs["stage"])
                each = self._facts.frame_bytes(spec) if rows else None
                size = rows * each if rows and each else None
            case "latents" if lengths := self._facts.lengths(spec.inputs["stage"][0]):
                clip = parse(ClipConfig, spec.config["clip"])
                size = latent_bytes(clip) * sum(len(clip.window.starts(own)) for own in lengths)
            case "export" | "init" if not self._history.measured(spec):
                size = self._export_bytes(spec)
        measured = self._history.measured(spec) if size is None else None
        return measured.bytes if measured else size

    def _download_bytes(self, fetch: Spec) -> int | None:
        if fetch.config["files"]["kind"] != "shard":
            models = self._plan.owner(fetch.id).pretrained.values()
            return next((model.size for model in models if fetch.id in model.fetch), None)
        # Several shards may lie in one file, which is stored once.
        files = {(size, checksum) for size, checksum in fetch.config["files"]["files"].values()}
        files -= self._counted_files
        self._counted_files |= files
        return sum(size for size, _ in files)

    def _export_bytes(self, spec: Spec) -> int | None:
        """Returns the size of the weights, and of the copy of a published VAE or tokenizer."""
        experiment = self._plan.owner(spec.id)
        job = self._jobs.get(experiment.links.get("train", ""))
        if not (job and job.weights):
            return None
        size = job.weights.model_bytes
        if spec.step == "export":
            copied = map(experiment.pretrained.get, ["codec.wan_vae", "language.tokenizer"])
            size += sum(model.size or 0 for model in copied if model)
        return size * (2 if spec.config.get("diffusers") else 1)

    def _memory_problem(self, job: TrainingJob) -> str | None:
        peak, card, training = self._peaks[job], self._card, _with_frames(job, self._card)
        if not (peak and card and training):
            return None
        estimate = MemoryEstimate(training)
        if training.resident_bytes > MOST_MEMORY * (card.bytes - estimate.state) > 0:
            return (
                f"{job.name} holds {training.resident_bytes / GIB:.1f} GiB of frames on each GPU, "
                f"over half of what is free on {card}. Set train.resident_frames=false."
            )
        # What `auto` fills does fit. So the question is whether its least does.
        if fits_card(least := estimate.peak().bytes, card):
            return None
        return _too_large(job, training, f"about {least / GIB:.1f}", card)

    def _disk_problem(self, disk: Disk) -> str | None:
        jobs = [job for job in self._trainings if job.spec.id in disk.artifacts]
        pruning = (job.weights for job in jobs if job.kept.keep_last and job.steps)
        spare = sum(weights.checkpoint_bytes for weights in pruning if weights)
        need = self.disk_bytes(disk) + spare
        if disk.free is None or need <= disk.free:
            return None
        by_step = Counter[str]()
        for artifact in disk.artifacts:
            by_step[artifact.partition("/")[0]] += round(self._bytes[artifact] or 0)
        options = [checkpoint_advice(jobs, disk.free - (by_step.total() - by_step["train"]))]
        enough = (step for step in CACHES if by_step[step] >= need - disk.free)
        options += [CACHES[step] for step in enough if step != "frames" or self._are_videos]
        largest = (f"{step} {format_gb(size / GB)}" for step, size in (+by_step).most_common(3))
        amount = f"about {format_gb(need / GB)} ({format_list(largest)})"
        return _too_full(disk, amount, options, jobs)

    @property
    def _are_videos(self) -> bool:
        sources = [source for own in self._plan.experiments for source in own.sources.values()]
        return all(set(own.streams.cameras) <= set(own.listing.video_cameras) for own in sources)


def require_room(plan: Plan, trainings: Iterable[str], card: Card | None) -> None:
    """Refuses trainings that surely cannot fit the card or the disk. It uses only lower bounds."""
    try:
        refusal = next(_refusals(plan, trainings, card), None)
    except Exception as error:  # a plug-in's footprint may raise anything, and no job needs it
        log.warning(f"Note: whether the training fits could not be estimated: {error!r}")
        return
    if refusal:
        raise ConfigError(refusal)


def _refusals(plan: Plan, trainings: Iterable[str], card: Card | None) -> Iterator[str]:
    facts = DatasetFacts(plan, may_read=False)
    # A mirror may hold the finished run, of which one checkpoint is then restored.
    certain = (a for a in trainings if not plan.owner(a).config.checkpoints.mirror)
    jobs = {artifact: TrainingJob(plan, artifact, facts, at_least=True) for artifact in certain}
    for job in jobs.values():
        if job.uses_gpus and (refusal := _precision_problem(job, card)):
            yield refusal
        if not (card and job.uses_gpus and job.training):
            continue
        if (least := MemoryEstimate(job.training).lower_bound()) > card.bytes:
            # The advice has to fit with all that the bound leaves out.
            likely = _with_frames(TrainingJob(plan, job.spec.id, facts), card)
            assert likely
            yield _too_large(job, likely, f"at least {least / GIB:.1f}", card)
    for disk in disks_of(plan.results, jobs):
        own = [jobs[artifact] for artifact in disk.artifacts]
        need = sum(job.disk_bytes or 0 for job in own)
        if disk.free is not None and need > disk.free:
            amount = f"at least {format_gb(need / GB)} for checkpoints"
            exports = sum(job.weights.model_bytes for job in own if job.weights)
            refusal = _too_full(disk, amount, [checkpoint_advice(own, disk.free - exports)], own)
            yield f"{refusal}\n`robomill plan` counts the other steps too."


def format_gb(gb: float) -> str:
    """Formats a size with three digits, in the unit that suits it."""
    units = {"TB": 1e3, "GB": 1, "MB": 1e-3}
    unit = next((name for name, size in units.items() if gb >= 0.9995 * size), "kB")
    value = gb / units.get(unit, 1e-6)
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def _precision_problem(job: TrainingJob, card: Card | None) -> str | None:
    is_fp8 = job.config.train.precision == "fp8"
    return fp8_refusal(card.name, card.capability) if card and is_fp8 else None


def _with_frames(job: TrainingJob, card: Card | None) -> Training | None:
    if not job.training:
        return None
    size = job.resident_bytes or 0
    if card and job.config.train.resident_frames == "auto":
        free = card.bytes - MemoryEstimate(job.training).state
        size *= size <= MOST_MEMORY * free
    return replace(job.training, resident_bytes=size)


def _assumptions(job: TrainingJob, peak: Peak, card: Card | None) -> str:
    train, counts = job.config.train, Counter(peak.levels)
    levels = ", ".join(f"{level} in {count} blocks" for level, count in counts.items())
    text = (
        f"peaks at {peak.bytes / GIB:.1f} GiB on each GPU, with micro-batches of "
        f"{peak.micro_batch} and train.recompute={levels if len(counts) > 1 else peak.levels[0]}."
    )
    tuned = [f"train.{k}=auto" for k in ("micro_batch", "recompute") if getattr(train, k) == "auto"]
    if tuned and not train.cuda_graph:
        text += f" That is the {'choice' if card else 'least'} of {' and '.join(tuned)}."
    if job.resident_bytes is None:
        text += " The frames of train.resident_frames come on top, and their size is not known yet."
    return text


def _too_large(job: TrainingJob, training: Training, amount: str, card: Card) -> str:
    state = MemoryEstimate(training).state
    finding = (
        f"{job.name} does not fit {card}: it needs {amount} GiB on each GPU, of which the "
        f"weights, their gradients and the optimizer's state take {state / GIB:.1f}."
    )
    advice = memory_advice(training, card, has_first_weights="weights" in job.spec.inputs)
    return "\n".join([finding, *advice])


def _too_full(disk: Disk, amount: str, options: list[str | None], jobs: list[TrainingJob]) -> str:
    lines = [
        f"The results do not fit the disk of {disk.folder}: they need {amount}, and "
        f"{format_gb((disk.free or 0) / GB)} are free."
    ]
    if any(options):
        lines += ["They fit with any of these:", *(f"  {own}" for own in options if own)]
    elif least := least_checkpoint_bytes(jobs):
        least += sum(job.frozen_bytes for job in jobs)
        lines.append(f"With checkpoints.keep_last=1, training needs {format_gb(least / GB)}.")
    lines.append("results=DIR chooses another disk, and `robomill gc` frees space on this one.")
    return "\n".join(lines)


def _gpus(request: Request | None) -> int:
    return request.gpus * int(request.resources.get("nodes", 1)) if request else 0


def _total(amounts: Iterable[float | None], unit: int = 1) -> float | None:
    amounts = list(amounts)
    return None if None in amounts else sum(filter(None, amounts)) / unit
