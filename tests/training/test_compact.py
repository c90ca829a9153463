"""8-bit moments, the offloaded EMA and FP8, which a CPU emulates. tests/gpu has them on a GPU."""

import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support.adapted import save, take_steps
from support.alone import new_train_state, world_of_one
from support.compact import COMPACT, WIDE, assert_offloading_changes_nothing, gradient_of
from support.families import FAMILIES, ODD
from support.footprints import sizes_of
from support.interruptions import whole
from support.ranks import run_ranks

from robomill.config.compose import compose_experiment
from robomill.config.training import moment_block
from robomill.launch.gpu_card import fp8_refusal
from robomill.models.build import build_on_meta
from robomill.pipeline.costs.weights import Weights
from robomill.training import preflight
from robomill.training.finetuning import fp8_layers
from robomill.training.state import TrainState
from robomill.utils.errors import ConfigError

WORLD, VIDEO = world_of_one(), WIDE["Wan"]
EIGHT_BITS = {"optimizer": "adamw_8bit"}


def test_a_block_of_moments_lies_within_a_row():
    shapes = [(8, 2048), (8, 1152), (8, 4304), (64, 3, 14, 14), (4096, 16), (4, 256), (8192,)]
    assert list(map(moment_block, shapes)) == [256, 128, 269, 84, None, None, None]


def test_8_bit_steps_are_those_of_torchaos_optimizer(monkeypatch):
    from torchao.optim import AdamW8bit as Theirs

    from robomill.training import adamw_8bit

    monkeypatch.setattr(adamw_8bit, "BLOCKS_AT_ONCE", 5)
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in [(16, 512), (7,)]]
    theirs = [torch.nn.Parameter(weight.detach().clone()) for weight in ours]
    keys = {"lr": 0.1, "betas": (0.9, 0.95), "weight_decay": 0.3}
    optimizers = adamw_8bit.AdamW8bit([{"params": ours}], **keys), Theirs(theirs, **keys)
    for _ in range(3):
        for own, other in zip(ours, theirs, strict=True):
            own.grad = other.grad = torch.randn_like(own)
        with torch.compiler.set_stance("force_eager"):
            for optimizer in optimizers:
                optimizer.step()
    torch.testing.assert_close(ours, theirs)
    assert optimizers[0].state[ours[0]]["exp_avg"].dtype == torch.uint8


def test_8_bit_moments_resume_to_the_same_bits_and_have_the_estimated_size(tmp_path):
    train_state = new_train_state(VIDEO, WORLD, freeze=["*.blocks.0"], **EIGHT_BITS)
    take_steps(train_state, VIDEO.batch, [1, 2])
    resumed = TrainState(VIDEO.blueprint, train_state.config, WORLD)
    resumed.resume(save(train_state, WORLD, tmp_path / "saved"))
    for each in (train_state, resumed):
        take_steps(each, VIDEO.batch, [3])
    torch.testing.assert_close(resumed.tensors(), train_state.tensors(), rtol=0, atol=0)

    files = {path.stem: load_file(path) for path in tmp_path.glob("saved/*.safetensors")}
    assert torch.uint8 in {tensor.dtype for tensor in files["optimizer"].values()}
    sizes = {kind: sum(tensor.nbytes for tensor in own.values()) for kind, own in files.items()}
    footprint = VIDEO.blueprint.model.footprint(sizes_of(VIDEO.blueprint, 5))
    weights = Weights(footprint, train_state.config)
    assert weights.frozen_bytes == sizes.pop("frozen")
    assert weights.checkpoint_bytes == pytest.approx(sum(sizes.values()), rel=0.01)


def test_an_offloaded_ema_has_the_same_values(monkeypatch):
    monkeypatch.setattr("robomill.training.optim.OFFLOADED_AT_ONCE", 1000)
    assert_offloading_changes_nothing(VIDEO, WORLD)


@pytest.mark.parametrize(
    "name", [own if own == "Wan" else pytest.param(own, marks=pytest.mark.slow) for own in WIDE]
)
def test_fp8_gradients_are_near_those_of_bf16_and_validation_is_in_bf16(name):
    family = WIDE[name]
    (expected, exact), (found, rounded) = (
        gradient_of(family, WORLD, precision=precision, recompute="selective")
        for precision in ("bf16", "fp8")
    )
    assert 0.01 < (found - expected).norm() / expected.norm() < 0.3
    assert exact.model.state_dict().keys() == rounded.model.state_dict().keys()
    with torch.no_grad():
        losses = [each.losses(family.batch, each.model.eval()) for each in (exact, rounded)]
    torch.testing.assert_close(*losses, rtol=0, atol=0)


def test_fp8_leaves_out_modulation_the_expert_and_what_is_skipped():
    def chosen(name, skipped=()):
        model = build_on_meta(WIDE[name].blueprint)
        layers = fp8_layers(model, skipped)
        return {name for name, module in model.named_modules() if module in layers}

    cosmos = chosen("Cosmos")
    assert "transformer.blocks.0.mlp.0" in cosmos
    assert not any("modulation" in name or ".blocks." not in name for name in cosmos)
    assert chosen("Cosmos", ["*.blocks.0"]) == {name for name in cosmos if ".blocks.1." in name}
    assert {name.partition(".")[0] for name in chosen("FlashWAM")} == {"video"}
    with pytest.raises(ConfigError, match=r"train\.fp8_skip"):
        chosen("Cosmos", ["nothing"])
    for family in (ODD, FAMILIES["visuomotor, flow, 2 cameras, history and text"]):
        with pytest.raises(ConfigError, match="no linear layer whose sides"):
            fp8_layers(build_on_meta(family.blueprint), [])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train.precision=fp8 train.lora.rank=4", "does not work with train.lora"),
        ("train.precision=fp8 train.compile=false", "Set train.compile=true"),
        ("train.fp8_skip=[a]", "acts only with train.precision=fp8"),
        ("train.offload_ema=true train.cuda_graph=true", "not work with train.cuda_graph"),
        ("train.offload_ema=true resources.gpus=2 parallel.shard_size=2", "parallel.shard_size"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(words, message):
    with pytest.raises(ConfigError, match=message):
        compose_experiment(["size=small", *words.split()])


def test_a_gpu_without_fp8_and_a_missing_torchao_are_refused(monkeypatch):
    assert "an A100 has 8.0. Set train.precision=bf16" in fp8_refusal("an A100", (8, 0))
    assert not any(fp8_refusal("a GPU", own) for own in [(8, 9), (12, 0), None])
    monkeypatch.setattr(preflight, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"precision=fp8 needs the torchao package"):
        preflight.require_torchao(["train.precision=fp8"])


@pytest.mark.slow
def test_shards_resume_to_the_same_bits_and_one_process_opens_them(tmp_path):
    run_ranks(tmp_path, "compact", ranks=2)
    expected = whole(tmp_path / "2")
    torch.testing.assert_close(whole(tmp_path / "resumed"), expected, rtol=0, atol=0)
    alone = new_train_state(VIDEO, WORLD, **COMPACT)
    alone.resume(tmp_path / "2")
    found = whole(save(alone, WORLD, tmp_path / "alone"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert take_steps(alone, VIDEO.batch, [3])[0]["loss"].isfinite()


@pytest.mark.slow
def test_a_run_with_both_trains_validates_and_exports(finished):
    words = ["train.precision=fp8", "train.optimizer=adamw_8bit", "model.ffn_width=256"]
    words += ["model.width=32", "model.heads=2"]
    output = finished.call(finished.prepare(*words)).output
    assert "Training on" in output and "torchao" not in output
    finished.build("export", *words)
    assert '"precision": "bf16"' in (finished.latest / "export/export.json").read_text()
    moments = load_file(finished.latest / "train/checkpoint/optimizer.safetensors")
    assert any(name.endswith("_scale") for name in moments)


@pytest.mark.slow
def test_a_users_program_that_loads_a_vae_hears_nothing_of_torchao():
    command = [sys.executable, "-c", "import robomill.models.encoders.wan_vae"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stderr == ""
