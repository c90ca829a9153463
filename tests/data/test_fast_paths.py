"""Each shortcut gives what the long way does."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from diffusers import AutoencoderKLWan
from support import pretrained
from support.alone import new_train_state, world_of_one
from support.families import COSMOS, FAMILIES, Family, random_batch, video_blueprint
from support.parity import random_model

from robomill.config.diffusion import SamplingConfig
from robomill.config.samples import CodecShape
from robomill.inference.compiling import compiled
from robomill.inference.cuda_graphs import CudaGraphCache, recording
from robomill.inference.pipeline import trained_model
from robomill.launch.device import best_device
from robomill.models.encoders import wan_vae
from robomill.models.encoders.codec import LinearCodec
from robomill.models.layers import attention
from robomill.models.layers.embeddings import text_of, without_zeros
from robomill.utils.errors import ConfigError

BACKBONES = {
    "Cosmos": COSMOS,
    "Wan": {},
    "control": {"backbone": "wan_control", "control": "canny"},
}


def video_family(**keys):
    blueprint = video_blueprint(**keys)
    return Family(blueprint, random_batch(blueprint, 2), [])


def loss_and_gradients(family, batch):
    model = random_model(family)
    loss = model(batch)["loss"]
    loss.backward()
    return loss, [weight.grad for weight in model.parameters()]


def padded(text, length):
    return torch.nn.functional.pad(text, (0, 0, 0, length - text.shape[1]))


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("name", BACKBONES)
def test_one_weighted_zero_does_for_all_of_a_prompts_padding(name):
    family = video_family(**BACKBONES[name])
    batch = family.batch | {"text": padded(family.batch["text"], 512).half()}
    batch["text"][1] = 0  # a dropped prompt
    trimmed = new_train_state(family, world_of_one()).trimmed(batch)
    assert trimmed["text"].shape[1] == 32
    expected = loss_and_gradients(family, batch)
    torch.testing.assert_close(loss_and_gradients(family, trimmed), expected, atol=1e-4, rtol=1e-3)
    del trimmed["text_counts"]
    assert not torch.isclose(loss_and_gradients(family, trimmed)[0], expected[0], rtol=1e-4)


@pytest.mark.parametrize(("longest", "kept"), [(0, 4), (3, 4), (4, 8), (7, 8), (8, 10), (10, 10)])
def test_a_trimmed_prompt_keeps_all_its_tokens_and_a_zero(longest, kept):
    batch = {"text": padded(torch.ones(2, longest, 3), 10)}
    batch["text"][:, 1:2] = 0  # within a prompt, a zero is a token like any other
    batch |= without_zeros(batch["text"], 4)
    assert batch["text"].shape[1] == kept
    assert batch.get("text_counts", torch.ones(2, 10)).sum(1).tolist() == [10, 10]


def test_the_weight_of_the_padding_survives_bf16():
    for length in range(66, 513):
        bias = text_of(without_zeros(torch.zeros(1, length, 1), 64)).bias.bfloat16().flatten()
        assert (bias[-1].float() - bias[0]).exp() == pytest.approx(length - 63, rel=2e-3)


def test_pi05_is_trimmed_to_its_longest_text_with_the_same_losses():
    family = FAMILIES["pi0.5, insulated, with text and codes"]
    model, batch = random_model(family), {key: all_[:2] for key, all_ in family.batch.items()}
    trimmed = model.with_less_padding(batch, 3)
    assert trimmed["tokens"].shape == trimmed["kinds"].shape == (2, 9)
    torch.testing.assert_close(model(trimmed), model(batch))


@pytest.mark.parametrize("name", BACKBONES)
def test_queries_in_parts_find_what_they_do_together(name, monkeypatch):
    family, attend, samples = video_family(**BACKBONES[name], size=(80, 112)), attention.attend, []
    batch = family.batch | without_zeros(padded(family.batch["text"][:, :1], 9), 2)
    monkeypatch.setattr(attention, "attend", lambda *a: samples.append(len(a[0])) or attend(*a))
    found = loss_and_gradients(family, batch)
    assert set(samples) == {2, 2 * 5}  # 105 queries, of which 2 keys want 16 in a part
    monkeypatch.setattr(attention, "QUERIES_TO_A_KEY", 1000)
    torch.testing.assert_close(found, loss_and_gradients(family, batch), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", BACKBONES)
@pytest.mark.parametrize("fp32_stream", [True, False])
def test_the_stream_between_blocks_has_the_precision_that_is_asked_for(name, fp32_stream):
    family, kinds = video_family(**BACKBONES[name], fp32_stream=fp32_stream), []
    model = random_model(family)
    model.blocks[-1].register_forward_hook(lambda _, inputs, x: kinds.append(x.dtype))
    exact = model(family.batch)["loss"]
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(family.batch)["loss"], exact, atol=0, rtol=0.02)
    assert kinds == [torch.float32, torch.float32 if fp32_stream else torch.bfloat16]


@pytest.mark.parametrize("name", FAMILIES)
def test_weights_that_are_rounded_once_give_the_bits_of_autocast(name):
    family, found, sizes = FAMILIES[name], [], []
    weights = random_model(family).state_dict()
    for bf16 in (False, True):
        model = trained_model(family.blueprint, weights, Path(), torch.device("cpu"), bf16=bf16)
        sizes.append(sum(weight.nbytes for weight in model.parameters()))
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            found.append(model.predict(family.batch, SamplingConfig(steps=1)))
    torch.testing.assert_close(*found, atol=0, rtol=0)
    assert sizes[1] < sizes[0]


@pytest.mark.parametrize("save", [pretrained.save_wan_vae, pretrained.save_wan22_vae])
def test_the_wan_encoder_is_diffusers_however_many_frames_a_pass_takes(save, tmp_path, monkeypatch):
    vae = pretrained.randomise(AutoencoderKLWan.from_pretrained(save(tmp_path)))
    encoder = wan_vae.ChannelsLastVae(vae.requires_grad_(False)).encode
    pixels = torch.randn(13, 16, 32, 3)
    expected = vae.encode(pixels[None].movedim(-1, 1)).latent_dist.mean[0].movedim(0, -1)
    for frames in (1, 8, 12):
        monkeypatch.setattr(wan_vae, "PIXELS_AT_ONCE", frames * 16 * 32)
        assert distance(encoder(pixels), expected) < 1e-5
    assert distance(encoder(pixels[:1]), expected[:1]) < 1e-5
    with torch.autocast("cpu", torch.bfloat16):
        assert 1e-4 < distance(encoder(pixels[:5]), expected[:2]) < 0.03


@pytest.mark.slow
def test_the_compiled_wan_vae_is_the_plain_one(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)  # so that it is put back
    vae = pretrained.randomise(AutoencoderKLWan.from_pretrained(pretrained.save_wan_vae(tmp_path)))
    fast = wan_vae.ChannelsLastVae(vae.requires_grad_(False).to(best_device()))
    pixels = torch.randn(5, 16, 32, 3, device=best_device())
    latents, tolerance = fast.encode(pixels), 5e-3 if pixels.is_cuda else 1e-5  # for TF32
    decoded = fast.decode(latents)
    fast.compile(compiled)
    assert distance(fast.encode(pixels), latents) < tolerance
    assert distance(fast.decode(latents), decoded) < tolerance


@pytest.mark.parametrize("save", [pretrained.save_wan_vae, pretrained.save_wan22_vae])
def test_the_wan_decoder_is_diffusers_however_many_frames_a_pass_takes(save, tmp_path, monkeypatch):
    vae = pretrained.randomise(AutoencoderKLWan.from_pretrained(save(tmp_path)))
    fast = wan_vae.ChannelsLastVae(vae.requires_grad_(False))
    side = 16 // vae.spatial_compression_ratio
    latents = torch.randn(4, side, 2 * side, vae.config.z_dim)
    expected = vae.decode(latents[None].movedim(-1, 1)).sample[0].movedim(0, -1)
    assert (expected.abs() < 1).float().mean() > 0.3  # the others are clamped
    for groups in (1, 2, 3):
        monkeypatch.setattr(wan_vae, "PIXELS_AT_ONCE", groups * 8 * 16 * 32)
        assert distance(fast.decode(latents).clamp(-1, 1), expected) < 1e-5
    assert distance(fast.decode(latents[:1]).clamp(-1, 1), expected[:1]) < 1e-5
    with torch.autocast("cpu", torch.bfloat16):
        assert 1e-4 < distance(fast.decode(latents[:2]).clamp(-1, 1), expected[:5]) < 0.05


def test_the_linear_codec_stays_in_fp32_under_autocast():
    shape = CodecShape(kind="linear", channels=4, time_stride=1, space_stride=2)
    video = torch.randint(256, (4, 2, 8, 8, 3), dtype=torch.uint8)
    codec = LinearCodec.fit(shape, [video])[0]
    with torch.autocast("cpu", torch.bfloat16):
        found = codec.encode(video)
        decoded = codec.decode(found)
    assert torch.equal(found, codec.encode(video)) and torch.equal(decoded, codec.decode(found))


@pytest.fixture
def replays(monkeypatch):
    """On a CPU: what it records is run again."""

    def record(self, function, batch):
        inputs, outputs = {"seed": batch["seed"].clone()}, function(batch)

        def replay():
            time.sleep(0.001)  # as a GPU would, it lets the other threads run
            outputs["actions"].copy_(function(inputs)["actions"])

        return SimpleNamespace(replay=replay), inputs, outputs

    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(CudaGraphCache, "_record", record)
    return CudaGraphCache()


def double(batch):
    return {"actions": 2 * batch["seed"]}


def test_a_replay_answers_in_and_out_of_inference_mode(replays):
    for seed, mode in enumerate([True, True, False, True]):
        with torch.inference_mode(mode):
            assert replays.call(double, {"seed": torch.tensor([seed])}) == {"actions": 2 * seed}


def test_threads_that_share_a_replay_each_get_their_own_answer(replays):
    batches = [{"seed": torch.tensor([seed])} for seed in range(40)]
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(partial(replays.call, double), batches))
    assert found == list(map(double, batches))


def test_a_broken_recording_is_refused_with_its_first_cause(monkeypatch):
    @contextmanager
    def broken(*_, **__):
        try:
            yield
        finally:
            raise RuntimeError("a previous error")

    monkeypatch.setattr(torch.cuda, "graph", broken)
    with pytest.raises(ConfigError, match=r"^Refused\. a copy$"), recording(None, None, "Refused."):
        raise RuntimeError("a copy")
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: nullcontext())
    with pytest.raises(torch.OutOfMemoryError), recording(None, None, "Refused."):
        raise torch.OutOfMemoryError
