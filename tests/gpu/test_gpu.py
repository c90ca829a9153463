"""What only a GPU can show. These need no fixture, so `--noconftest` runs them on bare PyTorch."""

import gc
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.adapted import KINDS, keys_for, take_steps
from support.alone import new_train_state, world_of_one
from support.families import FAMILIES, SPEAKS, Family, random_batch, video_blueprint, wam_blueprint
from support.parity import random_model

from robomill.artifacts.run import Run
from robomill.config.augment import AugmentConfig
from robomill.config.base import parse
from robomill.config.diffusion import SamplingConfig
from robomill.config.memory_search import LEVELS
from robomill.config.training import MonitorConfig, ScheduleConfig
from robomill.data.transforms.augment import augment
from robomill.inference.cuda_graphs import CudaGraphCache
from robomill.inference.pipeline import trained_model
from robomill.training.blocks import recompute
from robomill.training.compile import compile_block
from robomill.training.failures import diagnose
from robomill.training.memory import MIB, Diagnostics, MemoryWatch, record_allocations
from robomill.training.memory_tuner import MemoryTuner
from robomill.utils.errors import ConfigError

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def test_a_leak_is_reported_with_the_line_that_allocates_it(tmp_path, capsys):
    world = world_of_one("cuda")
    watch, kept = MemoryWatch(world, Run(tmp_path), 2**40, is_recording=False), []
    for step in range(1, 20):
        batch = torch.ones(200 * MIB, dtype=torch.uint8, device="cuda")  # larger, but replaced
        kept.append(batch[: 10 * MIB].clone())
        figures = watch.read(step)
    assert figures["gpu_peak_mib/0"] > figures["gpu_mib/0"] >= 390
    output = capsys.readouterr().out
    assert re.search(r"GPU memory has risen.*runs out near step \d+", output)
    (line,) = re.findall(rf"20.0 MiB at {__file__}:(\d+)", output)
    assert "kept.append" in Path(__file__).read_text().splitlines()[int(line) - 1]
    assert list(tmp_path.glob("diagnostics/leak-*.pickle"))


def test_running_out_of_memory_leaves_a_snapshot(tmp_path):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        torch.empty(2**50, device="cuda")
    ending = diagnose(caught.value, Run(tmp_path), rank=2, step=7)
    assert str(ending) == "out of memory at step 7 on rank 2"
    assert (tmp_path / "diagnostics/out-of-memory-step-7-rank-2.pickle").stat().st_size


def test_a_gpu_that_another_process_uses_is_refused():
    torch.ones(1, device="cuda")
    program = "from robomill.launch.gpus import require_free_gpus; require_free_gpus()"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "MiB in use by someone else" in done.stderr


def test_snapshots_come_at_their_steps(tmp_path):
    diagnostics = Diagnostics(MonitorConfig(snapshot_every=2), world_of_one("cuda"), Run(tmp_path))
    for step in (1, 2, 3):
        with diagnostics.around(step):
            torch.ones(1, device="cuda")
    record_allocations(False)
    assert [path.name for path in tmp_path.glob("*/*")] == ["snapshot-step-2-rank-0.pickle"]


def test_the_probed_batch_fits_and_twice_as_much_does_not():
    family, world = next(iter(FAMILIES.values())), world_of_one("cuda")
    train_state, total = (
        new_train_state(family, world, recompute="none"),
        torch.cuda.mem_get_info()[1],
    )
    block = train_state.model.blocks[0]
    # Each sample takes a tenth of the GPU.
    block.register_forward_hook(lambda _, inputs, x: x + x.new_zeros(len(x), total // 40).sum())

    def batch(draws):
        return {key: values[[0] * len(draws)] for key, values in family.batch.items()}

    assert (
        MemoryTuner(train_state, SimpleNamespace(batch=batch), world, share=64).micro_batch_size()
        == 8
    )
    train_state.train_step(1, [batch(range(8))])
    with pytest.raises(torch.OutOfMemoryError):
        train_state.train_step(2, [batch(range(16))])


def test_recompute_is_chosen_to_fill_the_memory_that_it_is_given():
    blueprint = video_blueprint(width=256, ffn_width=1024, layers=12, frames=33, size=(512, 512))
    family, world = Family(blueprint, random_batch(blueprint, 2), []), world_of_one("cuda")
    found, samples = [], SimpleNamespace(batch=lambda draws: family.batch)
    for gib in (1.1, 1.3, 1.6, 2, 2.4, 2.8, 20):
        gc.collect()
        torch.cuda.empty_cache()
        limit = torch.cuda.memory_allocated() + gib * 2**30
        share = limit / (torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved())
        train_state = new_train_state(family, world, gpu_memory=share)
        levels = MemoryTuner(train_state, samples, world, share=2).levels(2)
        for block, level in zip(train_state.model.blocks, levels, strict=True):
            recompute(block, level)
        for step in (1, 2):
            train_state.train_step(step, [family.batch])
        assert torch.cuda.max_memory_allocated() <= limit or set(levels) == {"full"}
        found.append(sum(map(LEVELS.index, levels)))
        del train_state, block
    assert found == sorted(found) and len(set(found)) >= 4 and set(levels) == {"none"}


@pytest.mark.parametrize(
    "name", [n for n in FAMILIES if FAMILIES[n].blueprint.model.type != "video"]
)
@pytest.mark.parametrize("guidance", [0, 1])
def test_a_replayed_policy_answers_each_question_as_one_that_is_not(name, guidance):
    family, device = FAMILIES[name], torch.device("cuda")
    weights = random_model(family).state_dict()

    def policy(*, rounded):
        model = trained_model(family.blueprint, weights, Path(), device, bf16=rounded)

        @torch.no_grad()
        @torch.autocast("cuda", torch.bfloat16, cache_enabled=False)
        def predict(batch):
            return model.predict(batch, SamplingConfig(steps=3, prefix_guidance=guidance))

        return predict

    plain, replayed = policy(rounded=False), partial(CudaGraphCache().call, policy(rounded=True))
    questions = [slice(start, start + size) for start in range(4) for size in (1, 3)]
    batches = [{key: all_[rows].cuda() for key, all_ in family.batch.items()} for rows in questions]
    for number, batch in enumerate(batches[:]):  # one graph must serve every delay
        held = torch.arange(batch["actions"].shape[1], device=device) < number // 2
        prefix = {"prefix": batch["actions"], "held": held.repeat(len(batch["seed"]), 1)}
        batches.append(batch | prefix)
    torch.testing.assert_close(list(map(replayed, batches)), list(map(plain, batches)))


def test_a_dead_graph_does_not_break_the_next_recording():
    def doubled(batch):
        if torch.cuda.is_current_stream_capturing():
            gc.collect()  # as Python may at any time
        return {"twice": 2 * batch["seed"]}

    for _ in range(2):
        replays = CudaGraphCache()
        replays.itself = replays  # so only the collector frees it
        found = [replays.call(doubled, {"seed": torch.tensor(n).cuda()}) for n in (1, 2, 3)]
        assert [int(each["twice"]) for each in found] == [2, 4, 6]


@pytest.mark.parametrize("name", FAMILIES)
def test_losses_and_predictions_are_those_of_the_cpu(name):
    model, batch = random_model(FAMILIES[name]), FAMILIES[name].batch
    sampling = SamplingConfig(steps=3, solver="two_step")
    with torch.no_grad():
        expected = model.loss(batch) | model.predict(batch, sampling)
        model, batch = model.cuda(), {key: values.cuda() for key, values in batch.items()}
        found = model.loss(batch) | model.predict(batch, sampling)
    torch.testing.assert_close(found, expected, check_device=False, atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize("level", ["none", "full"])
@pytest.mark.parametrize("name", [name for name in FAMILIES if name != SPEAKS])  # which is refused
def test_a_cuda_graph_takes_the_same_steps(name, level):
    """Its batches, rate and average must all change from one replay to the next."""
    family, found = FAMILIES[name], []
    keys = {"precision": "fp32", "recompute": level, "schedule": ScheduleConfig(warmup=500)}
    for cuda_graph in (False, True):
        train_state = new_train_state(family, world_of_one("cuda"), cuda_graph=cuda_graph, **keys)
        figures = []
        for step in range(1, 7):
            batch = family.batch | {"seed": family.batch["seed"] + 100 * step}
            halves = [{key: values[half::2] for key, values in batch.items()} for half in (0, 1)]
            figures.append(train_state.train_step(step, halves))
        with torch.no_grad(), train_state.ema.swapped_in():
            found.append([*figures, train_state.losses(family.batch)])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["video", "WAM"])
def test_adapters_learn_alike_in_a_compiled_graph_and_what_is_frozen_stays(kind):
    family, found = KINDS[kind], []
    adapting = keys_for(family, "LoRA")
    keys = {"precision": "fp32", "recompute": "selective", "schedule": ScheduleConfig(warmup=500)}
    first = random_model(family, **adapting).cuda().state_dict()
    for is_fast in (False, True):
        train_state = new_train_state(
            family, world_of_one("cuda"), cuda_graph=is_fast, **keys, **adapting
        )
        train_state.model.load_state_dict(first)
        for block in train_state.model.blocks if is_fast else []:
            compile_block(block)
        found.append(take_steps(train_state, family.batch, range(1, 7)))
        for name, weight in train_state.model.named_parameters():
            assert weight.requires_grad or torch.equal(weight, first[name])
            assert "lora_" not in name or not torch.equal(weight, first[name])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


def test_compiled_blocks_of_a_real_size_keep_the_gradients():
    """The compiler picks its kernels by size, and small ones hide its faults."""
    sizes = {"width": 256, "layers": 2, "heads": 4, "ffn_width": 1024}
    expert = {"width": 256, "ffn_width": 1024, "draws": 4}
    blueprint = wam_blueprint(expert, frames=5, size=(96, 96), text=False, **sizes)
    family, found = Family(blueprint, random_batch(blueprint, 256), []), []
    for compiles in (False, True):
        train_state = new_train_state(family, world_of_one("cuda"))
        for head in (train_state.model.video.heads[0].linear, train_state.model.expert.head):
            torch.nn.init.normal_(head.weight, std=0.02)
        for block in train_state.model.blocks if compiles else []:
            compile_block(block)
        train_state.accumulate([family.batch])
        found.append({name: weight.grad for name, weight in train_state.model.named_parameters()})
    plain, compiled = found
    assert [n for n, g in plain.items() if not (compiled[n] - g).norm() < 0.05 * g.norm()] == []


def test_random_augmentation_in_a_cuda_graph_is_that_of_the_cpu():
    config, random = parse(AugmentConfig, {"random": {}}), torch.Generator().manual_seed(0)
    video = torch.randint(256, (32, 2, 1, 24, 24, 3), dtype=torch.uint8, generator=random)
    batch = {"seed": torch.zeros(32, dtype=torch.int64).cuda(), "video": video.cuda()}
    augment(batch, config)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = augment(batch, config)["video"]
    batch["seed"].copy_(torch.arange(32))
    graph.replay()
    expected = augment({"seed": torch.arange(32), "video": video}, config)["video"]
    # Rounding may tip a pixel to its neighbour.
    assert ((found.cpu().int() - expected.int()).abs() > 2).float().mean() < 1e-3


def test_a_loss_that_reads_a_value_on_the_host_is_refused_as_a_graph():
    """Last, since a broken recording can leave the process unfit for others."""
    family = FAMILIES["Fast-WAM"]
    train_state = new_train_state(family, world_of_one("cuda"), cuda_graph=True)
    train_state.model.register_forward_hook(lambda _, inputs, losses: print(losses["loss"].item()))
    with pytest.raises(ConfigError, match=r"train\.cuda_graph=true: the step cannot be recorded"):
        for step in range(1, 4):
            train_state.train_step(step, [family.batch])
