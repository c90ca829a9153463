"""Frozen weights are held in bf16 if asked, and are stored once a run."""

import os
import shlex
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.adapted import KINDS, keys_for, save, take_steps
from support.alone import new_train_state, world_of_one
from support.families import ODD
from support.interruptions import forget_after_step_3

from robomill.artifacts.integrity import DamagedError, write_checksums
from robomill.artifacts.results import bytes_in
from robomill.artifacts.run import PROGRESS, read_progress
from robomill.checkpoint.format import EMA, MODEL, inference_weights, whole_weights
from robomill.config.base import plain
from robomill.config.training import TrainConfig
from robomill.training.state import TrainState
from robomill.utils.files import write_json

FILE, WORLD = "frozen.safetensors", world_of_one()
LORA = keys_for(ODD, "LoRA")


def assert_resumes(train_state, checkpoint):
    resumed = TrainState(train_state.model.blueprint, train_state.config, WORLD)
    resumed.resume(checkpoint)
    torch.testing.assert_close(resumed.tensors(), train_state.tensors(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "kind", ["video", *(pytest.param(own, marks=pytest.mark.slow) for own in ("WAM", "pi0.5"))]
)
def test_bf16_takes_the_same_steps_and_merges_in_fp32(kind, tmp_path):
    family, keys = KINDS[kind], keys_for(KINDS[kind], "LoRA")
    wide, narrow = (
        new_train_state(family, WORLD, frozen_precision=own, **keys) for own in ("fp32", "bf16")
    )
    steps = [take_steps(each, family.batch, [1, 2]) for each in (wide, narrow)]
    torch.testing.assert_close(*steps, rtol=0, atol=0)
    ours, theirs = save(narrow, WORLD, tmp_path / "bf16"), save(wide, WORLD, tmp_path / "fp32")
    assert (ours / FILE).stat().st_size < 0.9 * (theirs / FILE).stat().st_size
    assert_resumes(narrow, ours)
    merged = inference_weights(ours)
    torch.testing.assert_close(merged, inference_weights(theirs), rtol=0, atol=2**-8)
    layer = next(name for name in narrow.ema.averages if "lora_up" in name)
    weight = merged[layer.replace("lora_up", "weight")]
    assert not torch.equal(weight, weight.bfloat16().float())


def test_bf16_is_refused_without_autocast():
    with pytest.raises(ValueError, match=r"frozen_precision=bf16 needs autocast"):
        TrainConfig(batch_size=1, steps=1, lr=1, precision="fp32", frozen_precision="bf16")


def test_checkpoints_share_one_file_and_each_stands_alone(tmp_path):
    train_state = new_train_state(ODD, WORLD, **LORA)
    first = save(train_state, WORLD, tmp_path / "step-1")
    take_steps(train_state, ODD.batch, [1])
    second = save(train_state, WORLD, tmp_path / "step-2")
    assert (first / FILE).samefile(second / FILE)
    frozen = load_file(second / FILE).keys()
    assert all(frozen.isdisjoint(load_file(second / f"{own}.safetensors")) for own in (MODEL, EMA))
    assert bytes_in(tmp_path) == bytes_in(first) + bytes_in(second) - (first / FILE).stat().st_size
    shutil.rmtree(first)
    assert_resumes(train_state, second)
    (second / FILE).unlink()
    with pytest.raises(DamagedError, match=FILE):
        inference_weights(second)


@pytest.mark.parametrize("fault", ["a bit flips", "it is cut short", "the weight changes"])
def test_a_file_that_differs_is_not_shared(fault, tmp_path):
    train_state = new_train_state(ODD, WORLD, **LORA)
    file = save(train_state, WORLD, tmp_path / "step-1") / FILE
    content = file.read_bytes()
    if fault == "the weight changes":
        next(iter(train_state.tensors()["frozen"].values())).add_(1)
    else:
        content = content[:-1] + bytes([content[-1] ^ 1]) * (fault == "a bit flips")
        file.write_bytes(content)
    second, third = (save(train_state, WORLD, tmp_path / f"step-{step}") for step in (2, 3))
    assert file.read_bytes() == content
    assert (second / FILE).samefile(third / FILE)
    assert_resumes(train_state, third)


def test_a_checkpoint_with_the_frozen_weights_in_both_files_still_opens(tmp_path):
    train_state = new_train_state(ODD, WORLD, **LORA)
    take_steps(train_state, ODD.batch, [1])
    new = save(train_state, WORLD, tmp_path / "new")
    old = shutil.copytree(new, tmp_path / "old", ignore=shutil.ignore_patterns(FILE))
    for name in (f"{MODEL}.safetensors", f"{EMA}.safetensors"):
        save_file(load_file(new / name) | load_file(new / FILE), old / name)
    write_json(old / PROGRESS, plain(replace(read_progress(new), format=1)))
    write_checksums(old)
    assert_resumes(train_state, old)
    torch.testing.assert_close(whole_weights(old, EMA), whole_weights(new, EMA), rtol=0, atol=0)


@pytest.mark.slow
def test_a_run_keeps_them_through_a_resume_pruning_an_export_and_init(finished):
    shutil.rmtree(finished.results / "train")
    words = ["train.lora.rank=2", "train.precision=bf16", "train.frozen_precision=bf16"]
    finished.build("train", *words)
    run, unbroken = finished.run, finished.weights()
    forget_after_step_3(finished)
    inode = (run.checkpoint(3) / FILE).stat().st_ino
    finished.build("export", *words, "checkpoints.keep_last=1")
    assert run.saved_steps() == [6] and finished.weights() == unbroken
    assert (run.checkpoint(6) / FILE).stat().st_ino == inode
    assert not list(finished.results.glob(f"*trash/**/{FILE}"))
    exported = load_file(finished.latest / "export/model.safetensors")
    finished.build("init", f"init={run.checkpoint(6)}")
    taken = load_file(finished.latest / "init/model.safetensors")
    torch.testing.assert_close(taken, exported, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_advised_command_mends_all_checkpoints_and_loses_no_step(ranks, finished):
    words = ["train.lora.rank=2", "train.precision=bf16", "train.frozen_precision=bf16"]
    words += [f"init={finished.run.checkpoint(6)}"] * (ranks == 1)
    words += [f"parallel.ranks={ranks}", f"parallel.shard_size={ranks}"]
    finished.build("train", *words)
    run, unbroken = finished.run, finished.weights()
    *others, file = sorted(run.checkpoint(6).glob("frozen*"))
    with file.open("r+b") as damaged:
        damaged.seek(-4, os.SEEK_END)
        damaged.write(b"oops")
    with pytest.raises(DamagedError) as error:
        finished.build("export", *words)
    for other in others:
        other.unlink()
    finished.robomill(*shlex.split(str(error.value).splitlines()[-1])[1:])
    assert run.saved_steps() == [3, 6] and finished.weights() == unbroken
    assert file.samefile(run.checkpoint(3) / file.name)
    assert not list(run.checkpoints.glob(".*"))
    finished.build("export", *words)

    save_file({name: own + 1 for name, own in load_file(file).items()}, file)
    write_checksums(file.parent)  # as if the model had changed a weight without a gradient
    file.unlink()
    output = finished.robomill("mend", str(file.parent), succeeds=False).output
    assert "not those that the run began with" in output and not file.exists()
