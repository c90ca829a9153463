"""A compiled block is held to the plain one's gradients."""

import pytest
import torch
from support.families import FAMILIES
from support.parity import random_model

from robomill.errors import ConfigError
from robomill.training.compiling import compile_block
from robomill.training.recompute import recompute


def gradients(model, batch):
    model.loss(batch)["loss"].backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_check_leaves_no_trace_and_runs_once_for_each_shape(name, monkeypatch):
    calls = []

    def compile_counting(forward, **options):
        return lambda *args: calls.append(forward) or forward(*args)

    monkeypatch.setattr(torch, "compile", compile_counting)
    family = FAMILIES[name]
    model = random_model(family)
    for block in model.blocks:
        compile_block(block)
    expected = gradients(random_model(family), family.batch)
    torch.testing.assert_close(gradients(model, family.batch), expected, atol=0, rtol=0)
    model.loss(family.batch)
    assert len(calls) == 3 * len(model.blocks)
    model.loss({key: values[:2] for key, values in family.batch.items()})
    assert len(calls) == 5 * len(model.blocks)


@pytest.mark.parametrize(("factor", "stray"), [(0, 0), (3, 0), (float("nan"), 0), (1, 1e-3)])
def test_a_right_output_with_a_wrong_gradient_stops_training(factor, stray, monkeypatch):
    def compile_wrongly(forward, **options):
        def compiled(x, *others):
            x = x.clone()
            x.register_hook(lambda gradient: gradient * factor + stray)
            return forward(x, *others)

        return compiled

    monkeypatch.setattr(torch, "compile", compile_wrongly)
    family = FAMILIES["Fast-WAM"]
    model = random_model(family)
    compile_block(model.blocks[1])
    with pytest.raises(ConfigError, match=r"train\.compile=true.*VideoBlock .* for input 0\."):
        model.loss(family.batch)


@pytest.mark.parametrize("kind", ["full", "selective"])
def test_a_block_with_dropout_is_recomputed_alike_and_not_blamed_on_the_compiler(kind, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda forward, **options: forward)
    found = []
    for own in ("none", kind):
        torch.manual_seed(0)
        block = torch.nn.Sequential(
            torch.nn.Linear(8, 64), torch.nn.Dropout(), torch.nn.Linear(64, 8)
        )
        recompute(block, own)
        compile_block(block)
        block(torch.ones(1, 8)).sum().backward()
        found.append(block[0].weight.grad)
    assert torch.equal(*found)
