"""The fast paths of inference, with a GPU's kernels and graphs. `--noconftest` runs these too."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from support.families import COSMOS, Family, random_batch, video_blueprint
from support.fused import distance, inferring, plain_and_fused, prompted, speaking_pipeline
from support.parity import random_model

from robomill.config.diffusion import SamplingConfig
from robomill.inference.compiling import compiled
from robomill.inference.cuda_graphs import CudaGraphCache
from robomill.models.encoders.wan_vae import ChannelsLastVae

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

SAMPLING = SamplingConfig(steps=3)
# The heads have the published sizes, since those choose the kernels.
PI05 = {"width": 64, "heads": 8, "head_size": 256, "ffn_width": 128}
PI05["vision"] = {"width": 144, "layers": 2, "heads": 2, "ffn_width": 48, "patch": 2}
PI05["expert"] = {"width": 32, "ffn_width": 64, "channels": 5}


def in_fp32_and_bf16(compute):
    """Returns the exact result, and how far autocast alone takes it from that."""
    with inferring("cuda"):
        exact = compute()
    with inferring("cuda", bf16=True):
        return exact, distance(compute(), exact)


@pytest.mark.parametrize("compiles", [False, True])
def test_fused_pi05_in_a_graph_is_as_near_to_fp32_as_its_blocks_are(compiles):
    plain, fused, batch = plain_and_fused("cuda", bf16=True, **PI05)
    if compiles:
        fused.speed_up(compiled)
    replayed = partial(CudaGraphCache().call, partial(fused.predict, sampling=SAMPLING))
    errors = []
    for number, width in enumerate([32, 32, 32, 96, 96, 96, 32]):
        asked = prompted(batch, *[width - 1 - number] * 8, width=width)
        exact, usual = in_fp32_and_bf16(lambda own=asked: plain.predict(own, SAMPLING)["actions"])
        stance = torch.compiler.set_stance("fail_on_recompile" if number else "default")
        with stance, inferring("cuda", bf16=True):
            errors.append((distance(replayed(asked)["actions"], exact), usual))
    found, usual = torch.tensor(errors).mean(0)
    assert found < 2 * usual


@pytest.mark.parametrize(("compiles", "bf16"), [(False, False), (True, False), (False, True)])
def test_replayed_steps_write_what_unrecorded_ones_do(compiles, bf16):
    """In bf16 a near tie may go either way, so there the fused path is compared with itself."""
    plain, fused, batch = plain_and_fused("cuda", bf16=bf16)
    questions = [prompted(batch, length) for length in (3, 9, 5)]
    with inferring("cuda", bf16), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = [(fused if bf16 else plain).write(asked, -1, 8) for asked in questions]
        if compiles:
            fused.speed_up(compiled)
        fused.replay = CudaGraphCache().call
        found = [fused.write(asked, -1, 8) for asked in questions]
    torch.testing.assert_close(found, expected)


def test_after_a_warm_up_no_prompt_compiles_or_records(tmp_path):
    pipeline, batch = speaking_pipeline(tmp_path, "cuda")
    tasks = [[{"task": "go home " * count}] for count in (1, 15, 30)]
    expected = [pipeline(batch, task) for task in tasks]
    pipeline.warm_up(lambda: [pipeline(batch, tasks[0]) for _ in range(2)])
    recorded = len(pipeline._replays._recordings)
    with torch.compiler.set_stance("fail_on_recompile"):
        found = [pipeline(batch, task) for task in tasks]
    assert len(pipeline._replays._recordings) == recorded == 3
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.05)


def test_compiled_cosmos_with_trimmed_prompts_is_as_near_to_fp32_as_the_plain_one(monkeypatch):
    sizes = {"width": 256, "ffn_width": 512, "size": (192, 320), "fp32_stream": False}
    blueprint = video_blueprint(**COSMOS, **sizes)
    batch = {key: values.cuda() for key, values in random_batch(blueprint, 1).items()}
    batch["text"] = F.pad(batch["text"], (0, 0, 0, 507)).half()
    batch["negative_text"] = torch.zeros_like(batch["text"])
    model = random_model(Family(blueprint, batch, [])).cuda()
    predict = lambda: model.predict(batch, SamplingConfig(steps=2, guidance=2))["latents"]  # noqa: E731
    with monkeypatch.context() as untrimmed:
        untrimmed.setattr("robomill.models.video.model.TEXT_STEP", 512)
        exact, usual = in_fp32_and_bf16(predict)
    model.speed_up(compiled)
    with inferring("cuda", bf16=True):
        assert distance(predict(), exact) < 2 * usual


def test_the_decoder_at_full_width_is_as_near_to_fp32_as_diffusers_is(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # so that it is put back
    torch.manual_seed(0)
    vae, latents = AutoencoderKLWan().cuda().requires_grad_(False), torch.randn(1, 16, 4, 8, 12)
    exact, usual = in_fp32_and_bf16(lambda: vae.decode(latents.cuda()).sample[0].movedim(0, -1))
    fast = ChannelsLastVae(vae)
    for compiles in (False, True):
        if compiles:
            fast.compile(compiled)
        with inferring("cuda", bf16=True):
            found = fast.decode(latents[0].movedim(0, -1).contiguous().cuda())
        assert distance(found.clamp(-1, 1), exact) < 2 * usual
