"""What a family's config says of its weights and activations, against the real model."""

from dataclasses import replace

import pytest
import torch
from support.families import FAMILIES, SPEAKS, visuomotor_blueprint, vla_blueprint, wam_blueprint
from support.footprints import recipe, sizes_of

from robomill.config.base import parse
from robomill.config.encoders import WAN_VAES
from robomill.config.footprint import BF16
from robomill.config.training import TrainConfig
from robomill.models.base import build_model, linear_weights
from robomill.models.build import build_on_meta
from robomill.pipeline.costs.weights import Weights
from robomill.training.finetuning import adapt

BLUEPRINTS = {name: family.blueprint for name, family in FAMILIES.items()} | {
    "WAM with only the state": wam_blueprint(text=False, expert={"cross_attention": True}),
    "WAM with no context": wam_blueprint(text=False, proprio=False),
    "pi0.5, insulated": vla_blueprint(speaks=False, insulate=True),
    "three stages of a ResNet": visuomotor_blueprint(encoder="resnet18", resnet_stages=3),
    "no camera": visuomotor_blueprint(views=0),
    **{
        name: visuomotor_blueprint(size=(30, 50), encoder=name, text=True)
        for name in ("resnet18", "resnet50", "dinov2_small")
    },
}


def footprint_of(blueprint, text_tokens=5):
    return blueprint.model.footprint(sizes_of(blueprint, text_tokens))


@pytest.mark.parametrize("name", BLUEPRINTS)
def test_the_weights_and_blocks_are_the_models_own(name):
    model, footprint = build_on_meta(BLUEPRINTS[name]), footprint_of(BLUEPRINTS[name])
    weights, names = dict(model.named_parameters()), {w: n for n, w in model.named_parameters()}
    assert {n: own.shape for n, own in footprint.weights.items()} == {
        n: tuple(own.shape) for n, own in weights.items()
    }
    assert [set(part.weights) for part in footprint.parts if part.is_block] == [
        {names[weight] for weight in block.parameters()} for block in model.blocks
    ]
    assert {n for n, own in footprint.weights.items() if own.kind == "linear"} == {
        names[weight] for weight in linear_weights([model]) if weight.ndim == 2
    }
    assert {n for part in footprint.parts for n in part.frozen} == {
        n for n, weight in weights.items() if not weight.requires_grad
    }


@pytest.mark.parametrize(
    "keys",
    [
        {"freeze": ["vlm.vision", "*.k_proj"]},
        {"lora": {"rank": 3}},
        {"lora": {"rank": 2, "targets": ["expert", "vlm.projector"]}, "freeze": ["*.q_proj"]},
        {"lora": {"rank": 2, "full": ["*.blocks.0", "vlm.embedding"]}},
    ],
    ids=str,
)
def test_the_same_weights_learn_as_in_training(keys):
    blueprint = BLUEPRINTS[SPEAKS]
    train = parse(TrainConfig, {"batch_size": 1, "steps": 1, "lr": 1} | keys)
    adapt(model := build_on_meta(blueprint), train)
    weights = Weights(footprint := footprint_of(blueprint), train)
    assert sum(map(weights.stored, footprint.weights)) == sum(w.numel() for w in model.parameters())
    assert sum(map(weights.trained, footprint.weights)) == sum(
        weight.numel() for weight in model.parameters() if weight.requires_grad
    )


@pytest.mark.slow
def test_the_published_vaes_have_the_stated_sizes():
    from diffusers import AutoencoderKLWan

    wan_22 = {"z_dim": 48, "base_dim": 160, "decoder_base_dim": 256, "is_residual": True}
    wan_22 |= {"in_channels": 12, "out_channels": 12, "patch_size": 2}
    for channels, keys in {16: {}, 48: wan_22}.items():
        with torch.device("meta"):
            vae = AutoencoderKLWan(**keys)
        per_pixel = vae.encoder.conv_in.out_channels // keys.get("patch_size", 1) ** 2
        assert WAN_VAES[channels] == (sum(w.numel() for w in vae.parameters()), per_pixel)


def saved_bytes(model, samples, tokens):
    blueprint, clip = model.blueprint, model.blueprint.samples.clip
    batch = {
        "seed": torch.arange(samples),
        "latents": torch.randn(samples, clip.latent_views, *clip.latent_shape),
        "actions": torch.randn(samples, clip.window.action_steps, blueprint.action_channels),
        "state": torch.randn(samples, blueprint.state_channels or 1),
        "text": torch.randn(samples, tokens, blueprint.text_channels or 1),
        "tokens": torch.zeros(samples, tokens, dtype=torch.long),
        "kinds": torch.ones(samples, tokens, dtype=torch.long),
        "acts": torch.ones(samples, dtype=torch.bool),
    }
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with hooks, torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        model.loss(batch)
    return sum(storage.nbytes() for storage in kept.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "pusht_human model.layers=2 model.expert.layers=1",
        "robocasa_pi05 size=small model.layers=2 model.vision.layers=1 model.vocabulary=4000 "
        "language.recipe=null language.fast=null model.insulate=false",
        "my_arm frames.height=64 frames.width=64",
    ],
)
def test_the_activations_are_what_autograd_saves(words):
    """A CPU saves a little more than a GPU does, since its RMSNorm is not fused."""
    _, blueprint = recipe(words)
    model, sizes = build_model(blueprint), replace(sizes_of(blueprint, 32), value_bytes=BF16)
    of_one_sample = saved_bytes(model, 2, 32) - saved_bytes(model, 1, 32)
    counted = sum(part.eager for part in blueprint.model.footprint(sizes).parts)
    assert counted == pytest.approx(of_one_sample, rel=0.15)
