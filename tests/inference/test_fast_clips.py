"""A world model's shortcuts at inference give what the long way does."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import judges
from support.families import COSMOS, Family, random_batch, video_blueprint
from support.parity import random_model
from support.worlds import pictures, random_world

from robomill.config.diffusion import SamplingConfig
from robomill.config.evaluation import DreamConfig
from robomill.evaluation.dreams import DreamEnv, DreamStart
from robomill.inference import compiling, input_checks
from robomill.inference import pipeline as pipelines
from robomill.models.base import build_model
from robomill.models.video import model as video
from robomill.utils.errors import RobomillError

GUIDED = SamplingConfig(steps=2, guidance=3)


def guided_world(**keys):
    """Returns a model, and a batch whose prompts are mostly padding."""
    blueprint = video_blueprint(**keys)
    batch = random_batch(blueprint, 2)
    batch["text"] = F.pad(batch["text"], (0, 0, 0, 507)).half()
    batch["negative_text"] = torch.zeros(()).expand_as(batch["text"])
    return random_model(Family(blueprint, batch, [])).eval().requires_grad_(False), batch


@pytest.mark.parametrize(
    ("keys", "encoded"),
    [
        ({}, [1]),
        ({"given": 5, "views": 2}, [5]),
        ({"given_as": "channels", "residual": True}, [1]),
        ({"control": "cameras", "tasks": {"forecast": 1}}, [1, 9]),
        ({"structured_noise": {"channels": 2}}, [9]),
    ],
)
def test_frames_after_the_given_ones_are_not_encoded(keys, encoded, monkeypatch):
    short = random_world(frames=9, **keys).pipeline
    monkeypatch.setattr(video.WorldModel, "reads_only_given", False)
    whole = random_world(frames=9, **keys).pipeline
    clips = torch.randint(256, (2, 2, keys.get("views", 1), 9, 16, 16, 3), dtype=torch.uint8)
    batch = {"seed": torch.arange(2), "actions": torch.randn(2, 8, 2), "video": clips[0]}
    batch |= {"control_video": clips[1]} if "control" in keys else {}
    encode, lengths = short.codec.encode, []
    short.codec.encode = lambda frames: lengths.append(frames.shape[2]) or encode(frames)
    assert (short(batch)["video"].int() - whole(batch)["video"]).abs().max() <= 1
    assert lengths == encoded


@pytest.mark.parametrize("keys", [COSMOS, {}])
def test_prompts_are_sampled_without_most_of_their_padding(keys, monkeypatch):
    (model, batch), lengths = guided_world(**keys), set()
    model.blocks[0].register_forward_pre_hook(lambda _, args: lengths.add(args[1].text.shape[1]))
    found = model.predict(batch, GUIDED)
    assert lengths == {video.TEXT_STEP}
    monkeypatch.setattr(video, "TEXT_STEP", 512)
    torch.testing.assert_close(found, model.predict(batch, GUIDED), atol=1e-4, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [COSMOS | {"fp32_stream": False}, {}])
def test_all_blocks_steps_and_prompts_share_one_compiled_graph(keys):
    (model, batch), graphs = guided_world(**keys), []
    compiler = partial(
        torch.compile, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        expected = model.predict(batch, GUIDED)
        for _ in range(2):  # as the pipelines of two evaluation sets do
            model.speed_up(compiler)
            torch.testing.assert_close(model.predict(batch, GUIDED), expected)
        batch["text"][:, :90] = 1
        model.predict(batch, GUIDED)
    assert len(graphs) == 1


@pytest.fixture
def compiled_functions(monkeypatch):
    """Lists what pipelines compile from now on, on a machine that has Triton and a C compiler."""
    functions = []
    monkeypatch.setenv("CC", "cc")
    monkeypatch.setattr(compiling, "has_triton", lambda: True)
    monkeypatch.setattr(pipelines, "compiled", functions.append)
    return functions


@pytest.mark.parametrize(
    ("device", "steps", "samples", "compiles"),
    [
        ("cuda", 35, 32, True),
        ("cuda", 35, 4, False),
        ("cuda", 5, 32, False),
        ("cuda", 10_000, 1, False),
        ("cpu", 35, 32, False),
    ],
)
def test_only_much_work_on_a_gpu_is_compiled(device, steps, samples, compiles, compiled_functions):
    pipeline = random_world().pipeline
    droid = {"width": 2048, "layers": 28, "views": 3, "frames": 41, "size": (192, 320)}
    with torch.device("meta"):
        pipeline._model = build_model(video_blueprint(**COSMOS, **droid))
    pipeline.device, pipeline.sampling = torch.device(device), SamplingConfig(steps=steps)
    pipeline.expect(samples)
    assert len(compiled_functions) == (28 if compiles else 0)


@pytest.mark.parametrize(("batch_size", "compiles"), [(1, True), (256, False)])
def test_a_dream_counts_a_compilation_for_each_size_of_batch(
    batch_size, compiles, compiled_functions, monkeypatch
):
    world = random_world()
    world.pipeline.device = torch.device("cuda")
    monkeypatch.setattr(video.WorldModel, "seconds_saved_by_compiling", lambda *_: 2)
    config = DreamConfig(judge="mine", max_steps=14, batch_size=batch_size)
    start = DreamStart({"camera 0": pictures(1)}, np.zeros((0, 2)))
    DreamEnv(world, judges.Brightness(), config, [start] * 50)
    assert bool(compiled_functions) == compiles


@pytest.mark.parametrize("lacks", ["Triton", "a C compiler"])
def test_a_machine_that_cannot_compile_runs_uncompiled(lacks, compiled_functions, monkeypatch):
    if lacks == "Triton":
        monkeypatch.setattr(compiling, "has_triton", lambda: False)
    else:
        monkeypatch.delenv("CC")
        monkeypatch.setenv("PATH", "")
    pipeline, calls = random_world().pipeline, []
    pipeline.device = torch.device("cuda")
    pipeline.expect(10**12)
    pipeline.warm_up(lambda: calls.append("predict"))
    assert calls and not compiled_functions


def test_large_images_are_checked_in_threads_with_the_same_results(monkeypatch):
    world = random_world(views=2, tasks={"forecast": 1})
    seen = {f"camera {view}": pictures(1, 480 + view) for view in range(2)}
    found = world.checks(seen)
    with pytest.raises(RobomillError, match="camera 1 has only the values 1"):
        world.checks(seen | {"camera 1": np.ones_like(seen["camera 1"])})
    monkeypatch.setattr(input_checks, "THREADED_FROM", 2**30)
    np.testing.assert_equal(found, world.checks(seen))
