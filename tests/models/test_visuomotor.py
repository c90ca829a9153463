"""The visuomotor policy: its encoders beside transformers', what it reads, and what it learns."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from support.families import Family, random_batch, visuomotor_blueprint
from support.parity import random_model
from transformers import AutoModel, Dinov2Config, ResNetConfig

from robomill.config.base import plain
from robomill.config.diffusion import SamplingConfig
from robomill.config.model import BLUEPRINT
from robomill.models.base import build_model, origin_table
from robomill.models.build import build_on_meta, init_weights
from robomill.models.visuomotor import config as keys
from robomill.utils.errors import ConfigError

SAMPLING = SamplingConfig(steps=8)
EVERYTHING = {"views": 2, "history": 2, "history_step": 3, "text": True}


def started(blueprint, folder=None):
    model = build_on_meta(blueprint)
    model.load_state_dict(init_weights(blueprint, 0, folder), assign=True)
    return model


@torch.no_grad()
def assert_same_features(encoder, folder, size, mean, std, stages=4):
    """With text, since FiLM must start by changing nothing."""
    blueprint = visuomotor_blueprint(size, encoder=encoder, text=True, resnet_stages=stages)
    model = started(blueprint, folder)
    images = torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(0))
    standard = (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    outputs = AutoModel.from_pretrained(folder)(standard, output_hidden_states=True)
    theirs = outputs.last_hidden_state if stages == 4 else outputs.hidden_states[stages]
    theirs = theirs[:, 1:] if theirs.ndim == 3 else theirs.flatten(2).mT
    found = []
    model.encoder.register_forward_hook(lambda _, __, grid: found.append(grid.flatten(1, 2)))
    batch = random_batch(model.blueprint, 2) | {"latents": 2 * images[:, None, :, None] - 1}
    model.predict(batch, SAMPLING)
    torch.testing.assert_close(found[0], theirs, atol=1e-4 * theirs.abs().max().item(), rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("encoder", ["resnet18", "resnet50", "dinov2_small"])
def test_real_weights_give_transformers_features(encoder):
    repository = keys.PRETRAINED[encoder].repository
    folder = Path(snapshot_download(repository, allow_patterns=["*.json", "*.safetensors"]))
    usual = json.loads((folder / "preprocessor_config.json").read_text())
    assert_same_features(encoder, folder, (168, 224), usual["image_mean"], usual["image_std"])


def saved(config, folder):
    torch.manual_seed(0)
    model = AutoModel.from_config(config)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5) if "bias" not in name else tensor.normal_(std=0.1)
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def narrow(monkeypatch):
    monkeypatch.setitem(keys.PRETRAINED, "dinov2_base", keys.DinoShape("a/b", 12, 2, layers=2))
    monkeypatch.setitem(keys.PRETRAINED, "resnet34", keys.ResNetShape("a/b", (2, 1, 1, 1)))


def dino(heads=2):
    return Dinov2Config(hidden_size=12, num_attention_heads=heads, num_hidden_layers=2)


def resnet(**changes):
    widths = [64, 128, 256, 512]
    return ResNetConfig(depths=[2, 1, 1, 1], hidden_sizes=widths, layer_type="basic", **changes)


@pytest.mark.parametrize(
    ("encoder", "config", "stages"),
    [("dinov2_base", dino, 4), ("resnet34", resnet, 4), ("resnet34", resnet, 3)],
)
def test_what_transformers_saves_gives_its_features(encoder, config, stages, narrow, tmp_path):
    mean, std = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    assert_same_features(encoder, saved(config(), tmp_path), (42, 70), mean, std, stages)


@pytest.mark.parametrize(
    ("encoder", "config", "fault"),
    [
        ("dinov2_base", dino(heads=3), "num_attention_heads is 3"),
        ("dinov2_small", dino(heads=6), r"encoder\.layers\.2\.scale1 is missing"),
        ("resnet34", resnet(hidden_act="silu"), "hidden_act is silu"),
        ("resnet34", dino(), r"encoder\.stem\.weight is missing"),
    ],
)
def test_the_weights_of_another_encoder_are_refused(encoder, config, fault, narrow, tmp_path):
    model = build_on_meta(visuomotor_blueprint(encoder=encoder))
    with pytest.raises(ConfigError, match=f"model.encoder={encoder} .*{fault}"):
        model.published_weights(saved(config, tmp_path))


def test_the_table_of_first_weights_has_one_row_for_all_of_a_resnets_blocks(narrow, tmp_path):
    model = build_on_meta(visuomotor_blueprint(encoder="resnet34", resnet_stages=3))
    table = origin_table(model.published_weights(saved(resnet(), tmp_path)).origins)
    rows = [line.split()[:3] for line in table.splitlines()]
    assert ["encoder.layers.*.convs.*.weight", "8", "load"] in rows
    assert ["encoder.stages.*.layers.*.layer.*.convolution.weight", "2", "unused"] in rows


def test_dinov2_sees_the_edge_of_an_image_that_is_no_multiple_of_its_patch(narrow):
    encoder = build_model(visuomotor_blueprint((20, 33), encoder="dinov2_base")).encoder
    images = torch.zeros(2, 3, 20, 33)
    images[1, :, -2:, -2:] = 1
    assert not torch.allclose(*encoder(images))


@pytest.mark.parametrize("head", ["regression", "flow"])
def test_every_input_counts_and_no_sample_depends_on_another(head):
    blueprint = visuomotor_blueprint(head=head, **EVERYTHING)
    batch = random_batch(blueprint)
    model = random_model(Family(blueprint, batch, []))
    inputs = [batch[key].requires_grad_() for key in ("latents", "state", "past_states", "text")]
    gradients = torch.autograd.grad(model.predict(batch, SAMPLING)["actions"][3].sum(), inputs)
    for gradient in gradients:
        assert gradient.flatten(1).any(1).tolist() == [row == 3 for row in range(8)]
    assert gradients[0][3].abs().sum((1, 3, 4)).all()  # each view, at each step
    assert gradients[2][3].all()


def test_the_texts_padding_and_the_chunks_change_nothing():
    blueprint = visuomotor_blueprint(text=True)
    batch = random_batch(blueprint)
    model = random_model(Family(blueprint, batch, []))
    beyond = torch.arange(4)[:, None] >= batch["length"][:, None, None]
    padded = batch | {
        "text": torch.cat([batch["text"], torch.zeros(8, 7, 10)], dim=1),
        "actions": batch["actions"].masked_fill(beyond, 9),
    }
    torch.testing.assert_close(model.loss(padded), model.loss(batch))
    assert model.loss(batch | {"text": 0 * batch["text"]})["loss"].isfinite()


def test_state_noise_is_for_the_loss_alone():
    plain_one, noisy = (
        random_model(Family(visuomotor_blueprint(state_noise=noise), {}, [])) for noise in (0, 0.5)
    )
    batch = random_batch(noisy.blueprint)
    assert noisy.loss(batch)["loss"] != plain_one.loss(batch)["loss"]
    torch.testing.assert_close(noisy.predict(batch, SAMPLING), plain_one.predict(batch, SAMPLING))


def test_bf16_does_not_round_the_state_or_the_actions():
    blueprint = visuomotor_blueprint(views=0)
    batch = random_batch(blueprint) | {"state": 1 + 1e-4 * torch.arange(16.0).view(8, 2)}
    with torch.autocast("cpu", torch.bfloat16):
        actions = random_model(Family(blueprint, batch, [])).predict(batch, SAMPLING)["actions"]
    assert actions.dtype == torch.float32 and len(actions.unique(dim=0)) == 8


def trained(blueprint, draw, steps):
    torch.manual_seed(0)
    model = build_model(blueprint)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 5e-3 * (1 - step / steps)
        model.loss(draw(step))["loss"].backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.requires_grad_(False)


def test_the_text_chooses_which_of_two_objects_it_points_at():
    texts = torch.randn(2, 3, 10, generator=torch.Generator().manual_seed(0))

    def draw(step, size=32):
        random, rows = torch.Generator().manual_seed(step), torch.arange(size)
        places = torch.randint(21, (size, 2, 2), generator=random)  # of a red and a green square
        lines = torch.arange(24) - places[..., None]
        inside = (lines >= 0) & (lines < 4)
        squares = inside[:, :, 0, :, None] & inside[:, :, 1, None, :]
        images = torch.cat([squares, torch.zeros(size, 1, 24, 24)], dim=1)
        asked = torch.randint(2, (size,), generator=random)
        actions = places[rows, asked][:, None] / 10 - 1
        latents = images[:, None, :, None]
        return {"seed": rows, "latents": latents, "text": texts[asked], "actions": actions}

    blueprint = visuomotor_blueprint(
        (24, 24), chunk=1, text=True, proprio=False, conv={"widths": [16]}, width=32, layers=1
    )
    model = trained(blueprint, draw, 150)
    # Halfway between the two squares is 0.35 from each, on average.
    assert model.loss(draw(-1, 256))["loss"] < 0.15


def test_the_flow_head_keeps_two_ways_of_acting_apart():
    def draw(step, size=64):
        sides = torch.randint(2, (size, 1, 1), generator=torch.Generator().manual_seed(step))
        seeds = step * size + torch.arange(size)
        return {
            "seed": seeds,
            "state": torch.zeros(size, 2),
            "actions": (2.0 * sides - 1).expand(-1, 2, 2),
        }

    model = trained(visuomotor_blueprint(chunk=2, views=0, head="flow", width=32), draw, 200)
    chunks = model.predict(draw(999, 256), SAMPLING)["actions"].flatten(1)
    left, right = (((chunks - side).abs().amax(1) < 0.3).float().mean() for side in (-1, 1))
    assert left > 0.35 and right > 0.35 and left + right > 0.9


def test_a_trained_policy_starts_one_with_more_channels(tmp_path):
    narrow, wide = (visuomotor_blueprint(channels=n, history=1, views=0) for n in (2, 3))
    batch = random_batch(narrow)
    earlier = random_model(Family(narrow, batch, []))
    save_file(earlier.state_dict(), tmp_path / "model.safetensors")
    (tmp_path / BLUEPRINT).write_text(json.dumps(plain(narrow)))
    wider = {
        k: torch.nn.functional.pad(batch[k], (0, 1), value=5) for k in ("state", "past_states")
    }
    actions = started(wide, tmp_path).predict(batch | wider, SAMPLING)["actions"]
    torch.testing.assert_close(actions[..., :2], earlier.predict(batch, SAMPLING)["actions"])


@pytest.mark.parametrize(
    ("changes", "fix"),
    [
        ({"chunk": 2, "channels": 4}, r"Set window\.chunk=4"),
        ({"size": (42, 28)}, r"Set frames\.height=28 and frames\.width=42"),
    ],
)
def test_weights_of_the_same_shape_in_another_layout_are_refused(changes, fix, narrow, tmp_path):
    usual = {"size": (28, 42), "encoder": "dinov2_base", "proprio": False}
    earlier, later = visuomotor_blueprint(**usual), visuomotor_blueprint(**usual | changes)
    save_file(build_model(earlier).state_dict(), tmp_path / "model.safetensors")
    (tmp_path / BLUEPRINT).write_text(json.dumps(plain(earlier)))
    started(earlier, tmp_path)
    with pytest.raises(ConfigError, match=fix):
        started(later, tmp_path)


@pytest.mark.parametrize(
    ("changes", "scale"),
    [({}, 1), ({"encoder": "resnet18"}, 0.1), ({"encoder": "resnet18", "encoder_lr_scale": 2}, 2)],
)
def test_a_pretrained_encoder_learns_slowly_and_its_film_does_not(changes, scale):
    scales = build_on_meta(visuomotor_blueprint(text=True, **changes)).rate_scales
    assert set(scales.values()) == {scale} and "film.weight" not in scales
