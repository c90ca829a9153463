"""What a CPU cannot show of FP8, 8-bit moments, the offloaded EMA and frozen weights in bf16."""

from pathlib import Path

import pytest
import torch
from support.adapted import save, take_steps
from support.alone import world_of_one
from support.compact import (
    COMPACT,
    WIDE,
    assert_offloading_changes_nothing,
    gradient_of,
    randomized,
)
from support.interruptions import whole
from support.ranks import run_ranks

from robomill.training.blocks import recompute
from robomill.training.compile import compile_block
from robomill.training.optim import build_adamw
from robomill.training.state import TrainState

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
needs_fp8 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 9), reason="no FP8"
)
GPU, VIDEO = world_of_one("cuda"), WIDE["Wan"]


@needs_fp8
@pytest.mark.parametrize(
    ("name", "level"), [("Wan", "full"), ("Cosmos", "selective"), ("FlashWAM", "attention")]
)
def test_compiled_fp8_gradients_are_near_those_of_bf16(name, level):
    def prepare(block):
        recompute(block, level)
        compile_block(block)

    expected, _ = gradient_of(WIDE[name], GPU)
    with torch.profiler.profile() as profile:
        found, _ = gradient_of(WIDE[name], GPU, prepare, precision="fp8")
    assert any("scaled_mm" in event.name for event in profile.events())
    assert 0.01 < (found - expected).norm() / expected.norm() < 0.3


def test_compiled_8_bit_steps_are_those_of_the_cpu():
    states = [randomized(VIDEO, own, optimizer="adamw_8bit") for own in (world_of_one(), GPU)]
    random = torch.Generator().manual_seed(0)
    for _ in range(3):
        for on_cpu, on_gpu in zip(*(own.model.parameters() for own in states), strict=True):
            on_cpu.grad = torch.randn(on_cpu.shape, generator=random)
            on_gpu.grad = on_cpu.grad.cuda()
        for own in states:
            own.optimizer.step()
    for on_cpu, on_gpu in zip(*(own.model.parameters() for own in states), strict=True):
        # A moment that lies between two codes may be rounded either way.
        assert (on_gpu.cpu() - on_cpu).abs().mean() < 1e-4


def test_an_8_bit_step_makes_no_fp32_copy_of_a_large_table():
    train_state = randomized(VIDEO, GPU, optimizer="adamw_8bit")
    table = torch.nn.Embedding(2**18, 2048, device="cuda")
    optimizer = build_adamw(table, train_state.config, {"weight": 1})
    table.weight.grad = torch.randn_like(table.weight)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < 1.25 * table.weight.nbytes


def test_8_bit_moments_take_the_same_steps_in_a_cuda_graph():
    keys, found = {"optimizer": "adamw_8bit", "precision": "fp32"}, []
    for cuda_graph in (False, True):
        train_state = randomized(VIDEO, GPU, cuda_graph=cuda_graph, **keys)
        train_state.lr_at = lambda step: 1e-3 * step
        found.append([own["loss"] for own in take_steps(train_state, VIDEO.batch, range(1, 7))])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


def test_an_offloaded_ema_has_the_same_bits(monkeypatch):
    monkeypatch.setattr("robomill.training.optim.OFFLOADED_AT_ONCE", 1000)
    assert_offloading_changes_nothing(VIDEO, GPU)


@needs_fp8
def test_all_keys_together_are_saved_and_resumed(tmp_path):
    train_state = randomized(VIDEO, GPU, offload_ema=True, **COMPACT)
    take_steps(train_state, VIDEO.batch, [1, 2])
    assert all(average.is_pinned() for average in train_state.ema.averages.values())
    resumed = TrainState(VIDEO.blueprint, train_state.config, GPU)
    resumed.resume(save(train_state, GPU, tmp_path / "saved"))
    torch.testing.assert_close(resumed.tensors(), train_state.tensors(), rtol=0, atol=0)


def test_a_text_encoder_gives_the_same_bits_with_its_blocks_on_the_host(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

    from robomill.models.encoders.text_encoder import TextEncoder

    words = Tokenizer(models.WordLevel({"stack": 0, "cups": 1, "?": 2}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    UMT5EncoderModel(UMT5Config(vocab_size=3, num_layers=2)).bfloat16().save_pretrained(tmp_path)
    held, cramped = (TextEncoder(tmp_path, 4, GPU.device, share) for share in (0.9, 0))
    assert (cramped.encode("stack the cups") == held.encode("stack the cups")).all()
    assert not any(weight.is_cuda for weight in cramped._model.parameters())


@needs_fp8
@pytest.mark.slow
def test_shards_resume_under_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support/one_gpu"), ":")
    run_ranks(tmp_path, "compact", ranks=2, backend="nccl")
    torch.testing.assert_close(whole(tmp_path / "resumed"), whole(tmp_path / "2"), rtol=0, atol=0)
