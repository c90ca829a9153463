"""The estimate of GPU memory matches measured peaks, and by it every recipe fits 80 GB cards."""

from collections import Counter
from dataclasses import replace

import pytest
from support.footprints import training_of
from support.project import CHECKOUT

from robomill.config.training import MOST_AUTO_BYTES
from robomill.launch.gpu_card import GIB, Card
from robomill.pipeline.costs.advice import memory_advice
from robomill.pipeline.costs.gpu_memory import MemoryEstimate

CARD = 79.1 * GIB  # what an H100 80GB gives torch
OUTSIDE_TORCH = 3 * GIB  # an allowance for CUDA's context and NCCL's buffers
PI05 = "robocasa_pi05 resources.gpus=1"
FLOW_ONLY = "train.ema=null language.recipe=null language.fast=null model.insulate=false"
DROID = "droid_world_model resources.gpus=1"
LORA = "train.recompute=full train.lora.rank=16"
# torch.cuda.max_memory_allocated in GiB, on an H100 or an H200.
MEASURED = {
    "gr1_video2world resources.gpus=1 train.batch_size=1 train.recompute=selective": 70.9,
    f"{DROID} train.batch_size=2 train.recompute=selective": 48.6,
    f"{DROID} train.batch_size=1 {LORA}": 12.5,
    f"{PI05} train.batch_size=36 train.recompute=full": 74.6,
    f"{PI05} train.batch_size=8 {FLOW_ONLY} {LORA}": 17.0,
    "pusht_flashwam resources.gpus=1 train.batch_size=8 train.recompute=none": 85.3,
    "demo size=small": 3651 / 1024,
    "demo size=small train.recompute=full": 1097 / 1024,
}


@pytest.mark.parametrize("words", MEASURED)
def test_the_estimate_is_near_the_measured_peak_and_the_bound_below_it(words):
    estimate = MemoryEstimate(training_of(words))
    assert estimate.peak().bytes / GIB == pytest.approx(MEASURED[words], rel=0.1)
    assert estimate.lower_bound() / GIB < MEASURED[words]


def test_auto_is_resolved_as_it_was_on_an_h100():
    training = training_of("driving_canny resources.gpus=1 train.batch_size=1", text_tokens=128)
    peak = MemoryEstimate(training, available=78.6 * GIB).peak()
    assert Counter(peak.levels) == {"attention": 7, "selective": 23}
    assert peak.bytes / GIB == pytest.approx(70.8, rel=0.1)


def names_in(folder):
    return sorted(path.stem for path in (CHECKOUT / "config" / folder).glob("*.yaml"))


CHOICES = names_in("experiment")
CHOICES += ["gr1_video2world model=cosmos_14b", "pusht_flashwam model=fastwam"]
# Each model also with its own defaults. These take their sizes of picture and batch from a recipe.
NEED_A_RECIPE = ("cosmos_2b", "cosmos_14b", "wan_control")
CHOICES += [f"demo model={name}" for name in names_in("model") if name not in NEED_A_RECIPE]


@pytest.mark.parametrize("words", CHOICES)
def test_it_fits(words):
    training = training_of(f"{words} size=full")
    needed = MemoryEstimate(training).peak().bytes + OUTSIDE_TORCH
    assert needed < training.config.gpu_memory * CARD


def test_my_arm_takes_under_12_gib_with_three_cameras_and_resident_frames():
    training = training_of("my_arm model.views=3 model.text=true train.compile=false")
    training = replace(training, resident_bytes=MOST_AUTO_BYTES)
    assert MemoryEstimate(training).peak().bytes < 12 * GIB


def test_flashwam_would_not_fit_unsharded():
    training = training_of("pusht_flashwam parallel.shard_size=1")
    assert MemoryEstimate(training).peak().bytes > 100e9


@pytest.mark.parametrize(
    ("words", "gib", "keys"),
    [
        ("demo size=small", 2, ["train.micro_batch=16"]),
        ("pusht_flashwam parallel.shard_size=1", 80, ["parallel.shard_size=4"]),
        (f"{PI05} train.batch_size=32", 24, ["resources.gpus=", "train.lora.rank=16"]),
        (f"{PI05} train.batch_size=36", 60, ["train.offload_ema=true"]),
        (f"{PI05} train.batch_size=36", 44, ["resources.gpus=", "adamw_8bit", "lora"]),
        ("demo size=full", 22, ["resources.gpus=", "adamw_8bit", "train.lora.rank=16"]),
        ("pusht_flashwam resources.gpus=1", 22, ["resources.gpus=", "frozen_precision=bf16"]),
    ],
)
def test_each_advised_line_composes_and_fits(words, gib, keys):
    card = Card("a GPU", gib * GIB)
    _, *lines = memory_advice(training_of(words), card, has_first_weights=True)
    for line, key in zip(lines, keys, strict=True):
        overrides, _, promised = line.partition("(")
        peak = MemoryEstimate(training_of(f"{words} {overrides}")).peak().bytes
        assert key in overrides
        assert peak < card.bytes
        assert promised == f"{peak / GIB:.1f} GiB)"
