"""diffusers loads an export, and gives its output."""

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan, AutoModel, Cosmos2VideoToWorldPipeline, WanPipeline
from diffusers.pipelines.cosmos import pipeline_cosmos2_video2world
from PIL import Image
from support import exports, pretrained
from support.families import COSMOS, random_batch, video_blueprint

from robomill.config.base import plain
from robomill.config.compose import compose_experiment
from robomill.config.diffusion import SamplingConfig
from robomill.inference.diffusers_export import as_diffusers, write_diffusers
from robomill.inference.diffusers_usage import stock_pipeline, transformer_channels
from robomill.inference.export import open_export
from robomill.models.base import build_model
from robomill.models.diffusion import draws
from robomill.models.encoders.wan_vae import ChannelsLastVae
from robomill.report.model_card import model_card
from robomill.utils.errors import ConfigError

FORECAST = {"tasks": {"forecast": 1}}
COSMOS_FLOW = {"levels": "log_normal", "shift": 1, "given_level": 1e-4}


@pytest.mark.parametrize(
    ("keys", "streams"),
    [
        (COSMOS | {"width": 44, "ffn_width": 30, "patch": 1}, ["video", "video_given"]),
        (COSMOS | {"given": 5, "rays": True}, ["video", "video_given", "rays"]),
        ({"given": 0}, ["video"]),
        ({}, ["video", "video_given"]),
        (
            {"backbone": "wan_control", "control": "canny"},
            ["video", "control", "reference", "video_given"],
        ),
    ],
    ids=["Cosmos", "Cosmos with rays", "Wan from text", "Wan from a frame", "Wan with control"],
)
def test_the_transformer_gives_our_step(tmp_path, keys, streams):
    model = pretrained.randomise(build_model(video_blueprint(**FORECAST | keys)))
    blueprint, clip = model.blueprint, model.clip
    blueprint.model.check_diffusers(512)
    as_diffusers(blueprint, model.state_dict()).save_pretrained(tmp_path)
    theirs = AutoModel.from_pretrained(str(tmp_path))
    batch = random_batch(blueprint, 2) | {"text": torch.randn(2, 512, 10)}
    ours = model.predict(batch, SamplingConfig(steps=1))["latents"][:, 0]

    given = clip.codec.latent_frames(clip.window.given)
    is_given = (torch.arange(3) < given).float().view(3, 1, 1).expand(2, 1, 3, 4, 6)
    noise = draws.normal(batch["seed"], "video noise", clip.latent_shape)
    inputs = {key: batch[key][:, 0] for key in ("control", "rays") if key in batch}
    inputs |= {"video": noise.lerp(batch["latents"][:, 0], is_given), "video_given": is_given}
    inputs["reference"] = inputs["video"] * is_given
    assert list(transformer_channels(blueprint)) == streams
    latents, levels = torch.cat([inputs[name] for name in streams], dim=1), 1 - is_given
    if blueprint.model.backbone == "cosmos":
        velocity = theirs(latents, levels[..., :1, :1], batch["text"]).sample
    else:
        image = torch.zeros(2, 257, 1280) if theirs.config.image_dim else None
        timesteps = 1000 * levels[..., ::2, ::2].flatten(1)
        velocity = theirs(latents, timesteps, batch["text"], image).sample
    found = (noise - velocity)[:, :, given:]
    torch.testing.assert_close(found, ours[:, :, given:], atol=1e-4, rtol=1e-4)


class Guardrail:
    """Stands in for cosmos_guardrail's models, which are gated, beside random weights."""

    def to(self, *_):
        pass

    def check_text_safety(self, prompt):
        return True

    def check_video_safety(self, video):
        return video


def in_float16(encoder, inputs, output):
    """As robomill stores embeddings."""
    output.last_hidden_state.copy_(output.last_hidden_state.half())


def recording_latents(monkeypatch):
    """All that a VAE decodes from now on, in diffusers or in robomill."""
    decode, own_decode, seen = AutoencoderKLWan.decode, ChannelsLastVae.decode, []

    def recording(vae, latents, **keys):
        seen.append(latents)
        return decode(vae, latents, **keys)

    def own_recording(vae, latents):
        seen.append(latents[None].movedim(-1, 1))
        return own_decode(vae, latents)

    monkeypatch.setattr(AutoencoderKLWan, "decode", recording)
    monkeypatch.setattr(ChannelsLastVae, "decode", own_recording)
    return seen


@pytest.mark.parametrize(
    ("keys", "sampling", "kind"),
    [
        (COSMOS | {"flow": COSMOS_FLOW}, {"guidance": 3}, Cosmos2VideoToWorldPipeline),
        (
            {"given": 0, "flow": {"shift": 3, "shift_by_frames": True}},
            {"guidance": 2, "negative_prompt": "blurry"},
            WanPipeline,
        ),
    ],
    ids=["Cosmos", "Wan"],
)
def test_the_cards_pipeline_gives_our_video(tmp_path, monkeypatch, keys, sampling, kind):
    encoder = exports.save_encoder(tmp_path / "encoder")
    export = exports.random_export(
        tmp_path / "export", encoder, sampling=sampling | {"steps": 3}, frames=5, **keys
    )
    model = open_export(export, device="cpu")
    write_diffusers(export, model.settings.sampling)
    frame = np.random.default_rng(0).integers(0, 256, (16, 32, 3), np.uint8)
    latents = recording_latents(monkeypatch)
    ours = model.predict({"camera 0": frame, "task": exports.TASK}, seed=7)["camera 0"]

    _, snippet = exports.snippets(model_card(model, exports.training_record(), has_diffusers=True))
    for blank, own in {
        "'path/to/the/text/encoder'": repr(str(encoder)),
        'Image.new("RGB", (32, 16))': "picture",
        "\npipeline = ": "\nencoder.register_forward_hook(rounded)\npipeline = ",
        ").frames[0]": "latents=noise, output_type='np').frames[0]",
    }.items():
        snippet = snippet.replace(blank, own)
    noise = draws.normal(torch.tensor([7]), "video noise", [16, 2, 2, 4])
    names = {"picture": Image.fromarray(frame), "noise": noise, "rounded": in_float16}
    monkeypatch.setattr(pipeline_cosmos2_video2world, "CosmosSafetyChecker", Guardrail)
    monkeypatch.chdir(export)
    exec(snippet, names)
    assert type(names["pipeline"]) is kind
    torch.testing.assert_close(*latents, atol=1e-3, rtol=0)
    assert ours.std() > 10
    # Cosmos's pipeline rounds its pictures down, and robomill to the nearest.
    assert np.abs(255 * names["frames"][-len(ours) :] - ours).max() < 1.01


def test_the_gr1_recipe_at_full_size_fits_the_stock_pipeline():
    words = ["experiment=gr1_video2world", "size=full", "dataset.source=data"]
    config = compose_experiment(words).experiment
    config.model.check_diffusers(config.text.length)
    blueprint = exports.with_wan_vae(
        video_blueprint(16, 1024, frames=93, size=(432, 768), **plain(config.model))
    )
    with torch.device("meta"):
        theirs = as_diffusers(blueprint, build_model(blueprint).state_dict())
    assert stock_pipeline(blueprint) == "Cosmos2VideoToWorldPipeline"
    # The published count, less the weights of the padding mask.
    assert (theirs.config.in_channels, theirs.num_parameters()) == (17, 1_956_413_440 - 4 * 2048)


def test_what_diffusers_cannot_express_is_refused_at_planning(project):
    with pytest.raises(ConfigError) as refusal:
        project.plan("export.diffusers=true", "model.rope_scale=[1,2,2]")
    assert [line.strip() for line in str(refusal.value).splitlines()[1:]] == [
        "model.given_as=tokens, not channels",
        "model.residual=false, not true",
        "model.learned_positions=false, not true",
        "model.tasks.world_model=0, not 1.0",
        "model.rope_scale=[1,1,1], not [1.0,2.0,2.0]",
    ]
    policy = compose_experiment(["experiment=robocasa_pi05"]).experiment.model
    with pytest.raises(ConfigError, match="is for Cosmos and Wan video models"):
        policy.check_diffusers(512)
    with pytest.raises(ConfigError, match=r"model\.views=1, not 3"):
        video_blueprint(**FORECAST, views=3).model.check_diffusers(512)


@pytest.mark.slow
def test_the_step_writes_the_copy_also_of_an_untrained_model(finished):
    keys = ["model.given_as=tokens", "model.residual=false", "model.learned_positions=false"]
    keys += ["model.tasks.world_model=0", "train.steps=0", "export.diffusers=true"]
    export = finished.build("export", *keys).out
    assert AutoModel.from_pretrained(f"{export}/diffusers/transformer").config.in_channels == 9
    card = (export / "README.md").read_text()
    assert "This run did not train it" in card
    assert "None of diffusers' pipelines" in card
