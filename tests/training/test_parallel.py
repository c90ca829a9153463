"""Every layout computes what one process does, for every model family."""

import fnmatch
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.adapted import KINDS, assert_frozen_kept, merged_model
from support.families import FAMILIES, ODD, SPEAKS
from support.parity import ADAPTED, LAYOUTS, random_model, write
from support.ranks import (
    assert_a_silent_rank_is_noticed,
    assert_replicas_reduce_once,
    one_process,
    run_ranks,
)

from robomill.config.compose import compose_experiment

FP32 = [name for name in LAYOUTS if "bf16" not in name]


def assert_same(ranks, expected):
    for measured in ranks:
        for name, wanted in expected.items():
            scale = max(wanted.abs().max().item(), 1e-3 * measured["norm"].item())
            torch.testing.assert_close(measured[name], wanted, rtol=0, atol=1e-5 * scale, msg=name)


def assert_same_text(ranks):
    # Rank 0 ends at its first token, and must stay for the passes of the rank that it shards with.
    model = random_model(FAMILIES[SPEAKS])
    for rank, written in enumerate(ranks):
        whole = write(model, rank)["whole"]
        assert torch.equal(written["whole"], whole)
        assert torch.equal(written["ended"], whole if rank else whole[:, :1].expand(1, 5))


def assert_adapted_alike(measured, kind, layout):
    in_bf16 = "bf16" in layout
    ranks = measured(kind, layout)
    expected = one_process(kind, 1 if in_bf16 else None, ADAPTED[layout]["way"])
    assert set(ranks[0]) == {*expected, "sharded"}
    assert_same(ranks, expected)


def assert_resumes_and_merges(folder, family):
    ours, resumed = (
        {path.name: path.read_bytes() for path in (folder / name).glob("*.safetensors")}
        for name in ("2", "resumed")
    )
    assert len(ours) == 8 and ours == resumed
    assert_frozen_kept(family, folder / "0", folder / "2")
    merged = merged_model(family, folder / "2").loss(family.batch)
    for rank in range(4):
        torch.testing.assert_close(merged, load_file(folder / f"losses {rank}"))


@pytest.mark.slow
def test_layouts_give_the_loss_and_gradients_of_one_process(tmp_path, subtests):
    measured = run_ranks(tmp_path, "layouts", ranks=4)
    for family in FAMILIES:
        expected = one_process(family)
        for layout in FP32:
            with subtests.test(f"{family}: {layout}"):
                assert_same(measured(family, layout), expected)
        with subtests.test(f"{family}: sharded blocks round as autocast does"):
            # Outside the blocks, gradients in bf16 are summed in another order.
            exact = one_process(family, samples_a_pass=1)
            in_blocks = {
                name: exact[name] for name in exact if ".blocks." in name or name == "loss"
            }
            assert_same(measured(family, "FSDP in bf16"), in_blocks)
        with subtests.test(f"{family}: what is sharded"):
            names = list(expected)[2:]
            sharded = {
                layout: {
                    n
                    for n, s in zip(names, measured(family, layout)[0]["sharded"], strict=True)
                    if s
                }
                for layout in FP32
            }
            patterns = FAMILIES[family].unsharded
            spared = {
                name for pattern in patterns for name in fnmatch.filter(names, f"{pattern}.*")
            }
            assert not sharded["DDP"]
            assert sharded["HSDP"] > sharded["HSDP"] - spared == sharded["HSDP, modules unsharded"]
    with subtests.test("shards write what the whole model writes"):
        assert_same_text(measured(SPEAKS, "writes"))
    for size in (1, 2, 4):
        with subtests.test(f"a user's odd model in shards of {size}"):
            ranks, expected = measured("odd", f"shards of {size}"), one_process("odd")
            assert_same(ranks, expected)
            assert set(ranks[0]) == {*expected, "sharded"}
    for kind, family in KINDS.items():
        with subtests.test(f"{kind}: sharded LoRA resumes, keeps what is frozen, and merges"):
            assert_resumes_and_merges(tmp_path / kind, family)
        for layout in ADAPTED if family is not ODD else []:
            with subtests.test(f"{kind}: {layout}"):
                assert_adapted_alike(measured, kind, layout)
    with subtests.test("replicas reduce once a step"):
        assert_replicas_reduce_once(measured)
    for size in (4, 2):
        refusal = (tmp_path / f"refusal {size} 0").read_text()
        assert "A pass did not use layers.0.odd.weight" in refusal


@pytest.mark.slow
def test_compiled_blocks_do_too(tmp_path, monkeypatch):
    # Kernels without vector instructions build faster. test_training.py compiles some with them.
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")
    measured = run_ranks(tmp_path, "compiled", ranks=2)  # enough to shard, and to split tokens
    for family in FAMILIES:
        ranks = measured(family, "compiled")
        assert ranks[0]["graphs"] > 0
        assert_same(ranks, one_process(family))


@pytest.mark.slow
def test_a_rank_that_does_not_answer_fails_the_first_all_reduce(tmp_path):
    assert_a_silent_rank_is_noticed(tmp_path, "gloo", "GLOO_SOCKET_IFNAME")


def test_every_model_has_a_family(tmp_path, monkeypatch):
    files = (Path(__file__).parents[2] / "config/model").glob("*.yaml")
    choices = (
        [f"model={path.stem}", "size=full", "experiment=bare", "dataset.source=data"]
        for path in files
    )
    recipe = tmp_path / "config/experiment/bare.yaml"
    recipe.parent.mkdir(parents=True)
    recipe.write_text(
        "# @package _global_\n"
        "{frames: {height: 64, width: 64}, window: {frames: 1, given: 0},\n"
        " train: {steps: 9000, batch_size: 8, lr: 1, schedule: {length: 9000}}}"
    )
    monkeypatch.chdir(tmp_path)
    types = {compose_experiment(words).experiment.model.type for words in choices}
    assert types <= {family.blueprint.model.type for family in FAMILIES.values()}
