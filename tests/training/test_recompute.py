"""What blocks keep for the backward pass, and how that is fitted to the memory."""

import pytest
import torch
from support.alone import world_of_one
from support.families import FAMILIES
from support.parity import random_model
from torch.utils.flop_counter import FlopCounterMode

from robomill.config.cluster import ResourcesConfig
from robomill.config.memory_search import LEVELS, raised
from robomill.launch.supervisor import environment
from robomill.training.blocks import recompute
from robomill.training.memory_tuner import RememberedFit

KEPT = {"full": 1, "attention": 3, "selective": 10, "none": 20}
LETTERS = {level[0]: level for level in LEVELS}


@pytest.mark.parametrize(
    ("before", "room", "after"),
    [
        ("fff", -5, "fff"),
        ("fff", 1, "fff"),
        ("fff", 4, "faa"),
        ("fff", 12, "aaa"),
        ("fff", 13, "aas"),
        ("fff", 56, "sss"),
        ("fff", 57, "nnn"),
        ("faa", 9, "aas"),
        ("aas", -1, "aas"),
    ],
)
def test_levels_rise_evenly_from_the_last_block_and_stay_within_the_room(before, room, after):
    levels = raised([LETTERS[letter] for letter in before], [KEPT] * 3, room)
    assert levels == [LETTERS[letter] for letter in after]


def test_a_block_that_needs_more_than_is_left_holds_back_the_others():
    large = {level: 10 * size for level, size in KEPT.items()}
    assert raised(["full"] * 3, [KEPT, large, KEPT], 21) == ["full", "full", "attention"]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_level_gives_the_same_gradients_and_redoes_less_than_the_one_before(family):
    kept, flops, attentions, gradients = {}, {}, {}, {}
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    for level in LEVELS:
        model, sizes = random_model(FAMILIES[family]), []
        for block in model.blocks:
            recompute(block, level)

        weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

        def note(tensor, sizes=sizes, weights=weights):
            sizes.append(tensor.nbytes * (tensor.untyped_storage().data_ptr() not in weights))
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = model(FAMILIES[family].batch)["loss"]
        with FlopCounterMode(
            display=False, custom_mapping={attention: lambda *_, **__: 1}
        ) as counter:
            loss.backward()
        attentions[level] = counter.get_flop_counts()["Global"].get(attention, 0)
        kept[level], flops[level] = sum(sizes), counter.get_total_flops() - attentions[level]
        gradients[level] = [weight.grad for weight in model.parameters()]
    assert max(kept["full"], kept["attention"], kept["selective"]) < kept["none"] / 2
    assert flops["none"] == flops["selective"] < flops["attention"] < flops["full"]
    if FAMILIES[family].blueprint.model.type == "visuomotor":  # it has no attention to keep
        assert not any(attentions.values())
    else:
        assert [level for level in LEVELS if attentions[level]] == ["full"]
    torch.testing.assert_close(list(gradients.values()), [gradients["none"]] * len(LEVELS))


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, "expandable_segments:True"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"}, "max_split_size_mb:64"),
        ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:64"}, None),
    ],
)
def test_the_allocator_leaves_no_gaps_unless_the_user_sets_it_up(own, expected, monkeypatch):
    for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)
    assert environment(ResourcesConfig(env=own)).get("PYTORCH_CUDA_ALLOC_CONF") == expected


def test_a_fit_is_remembered_once_and_only_under_the_same_conditions(tmp_path):
    own, other = (RememberedFit(tmp_path / "new", world_of_one(), gib) for gib in (79, 23))
    assert own.take() is None
    own.keep(4, ["full", "selective"])
    assert other.take() is None
    assert [own.take(), own.take()] == [(4, ["full", "selective"]), None]
    own.keep(2, [])
    assert own.take() == (2, [])
    for damage in ("{", "[]", '{"micro_batch": 1, "levels": ["other"]}'):
        own.keep(2, [])
        next(tmp_path.glob("new/*")).write_text(damage)
        assert own.take() is None
