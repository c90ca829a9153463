"""pi0.5 against the one in transformers, whose weights it loads in LeRobot's layout."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from support.families import vla_batch, vla_blueprint
from transformers import PI05Config, PI05ForConditionalGeneration

from robomill.config.base import plain
from robomill.config.compose import compose_experiment
from robomill.config.diffusion import SamplingConfig
from robomill.config.model import BLUEPRINT
from robomill.models.base import build_model
from robomill.models.build import build_on_meta, init_weights
from robomill.models.vla.state_dict_adapter import RENAMES
from robomill.models.weight_files import renamed
from robomill.utils.errors import RobomillError
from robomill.utils.files import write_json

EXPERT = {"width": 14, "ffn_width": 19, "channels": 5}
BLUEPRINT_5 = vla_blueprint(speaks=False, channels=5, expert=EXPERT)
HEAD = "paligemma_with_expert.paligemma.lm_head.weight"
EMBEDDING = "paligemma_with_expert.paligemma.model.language_model.embed_tokens.weight"


def their_config(ours):
    def sizes(part, **more):
        return {"hidden_size": part.width, "intermediate_size": part.ffn_width} | more

    gemma = {"model_type": "gemma", "num_hidden_layers": ours.layers, "head_dim": ours.head_size}
    gemma |= {"num_attention_heads": ours.heads, "num_key_value_heads": 1}
    siglip = {"num_hidden_layers": ours.vision.layers, "num_attention_heads": ours.vision.heads}
    siglip |= {"model_type": "siglip_vision_model", "vision_use_head": False}
    return PI05Config(
        vlm_config={
            "model_type": "paligemma",
            "text_config": sizes(ours, vocab_size=ours.vocabulary, **gemma),
            "vision_config": sizes(ours.vision, image_size=8, patch_size=4, **siglip),
            "projection_dim": ours.width,
            "image_token_id": ours.vocabulary,
        },
        dit_config=sizes(ours.expert, **gemma),
        chunk_size=4,
        max_action_dim=5,
    )


def saved(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


@pytest.fixture
def theirs():
    torch.manual_seed(0)
    model = PI05ForConditionalGeneration(their_config(BLUEPRINT_5.model))
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return model


@pytest.fixture
def files(theirs, tmp_path):
    """As LeRobot names them."""
    return {
        name.replace("language_model.model.", "language_model."): tensor.clone()
        for name, tensor in saved(theirs, tmp_path / "theirs").items()
    }


def loaded(files, folder, blueprint=BLUEPRINT_5):
    save_file(files, folder / "model.safetensors")
    model = build_model(blueprint)
    model.load_state_dict(init_weights(blueprint, 0, folder))
    return model


def their_inputs(batch):
    pictures = 2 * (8 // 4) ** 2
    return {
        "input_ids": F.pad(batch["tokens"], (pictures, 0), value=BLUEPRINT_5.model.vocabulary),
        "attention_mask": F.pad(batch["kinds"], (pictures, 0), value=1),
        "pixel_values": batch["latents"][:, :, :, 0],
        "pixel_attention_mask": torch.ones(8, 2, dtype=torch.bool),
    }


def test_velocity_loss_and_gradients_are_theirs(theirs, files, tmp_path):
    ours, batch, calls = loaded(files, tmp_path), vla_batch(BLUEPRINT_5), []
    del batch["length"]
    batch["tokens"] += 1  # they keep 0 for padding, and give it no gradient
    ours.expert.register_forward_hook(lambda _, x, y: calls.append((x[0][:, 0], x[1][:, 0], y)))
    loss = ours(batch)["loss"]
    ((noisy, levels, velocity),), actions = calls, batch["actions"]
    noise = actions + (noisy - actions) / levels[:, None, None]
    expected = theirs(**their_inputs(batch), actions=actions, noise=noise, timestep=levels)
    torch.testing.assert_close(velocity[:, 0], expected.logits, rtol=0, atol=2e-4)
    torch.testing.assert_close(loss, expected.loss, rtol=1e-4, atol=0)

    (loss + expected.loss).backward()
    for weight in theirs.parameters():
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    wanted = renamed(saved(theirs, tmp_path / "gradients"), RENAMES)
    largest = max(gradient.abs().max() for gradient in wanted.values())
    for name, weight in ours.named_parameters():
        found = weight.grad if weight.requires_grad else torch.zeros_like(weight)
        scale = max(wanted[name].abs().max(), 1e-4 * largest)
        torch.testing.assert_close(found, wanted[name], rtol=0, atol=1e-3 * scale, msg=name)


@torch.no_grad()
@pytest.mark.parametrize("is_fused", [False, True])
def test_sampled_actions_are_theirs(theirs, files, tmp_path, is_fused):
    ours, batch, noise = loaded(files, tmp_path), vla_batch(BLUEPRINT_5), torch.randn(8, 4, 5)
    expected = theirs.eval().sample_actions(**their_inputs(batch), noise=noise)
    if is_fused:
        ours.finalize()
    found = ours.sample(batch, noise[:, None], SamplingConfig(steps=10))
    torch.testing.assert_close(found[:, 0], expected, rtol=0, atol=2e-4)


def test_the_full_size_has_the_shapes_of_theirs():
    config = compose_experiment(["experiment=robocasa_pi05"]).experiment
    clip = replace(BLUEPRINT_5.samples.clip, frames=config.frames.size)
    samples = replace(BLUEPRINT_5.samples, clip=clip)
    ours = build_on_meta(replace(BLUEPRINT_5, model=config.model, samples=samples))
    with torch.device("meta"):
        theirs = PI05ForConditionalGeneration(PI05Config())
    shapes = [sorted(tuple(w.shape) for w in model.parameters()) for model in (ours, theirs)]
    assert shapes[0] == shapes[1]


def test_all_spellings_of_the_layout_load_alike(files, tmp_path):
    expected = loaded(files, tmp_path).state_dict()
    assert {EMBEDDING, "action_in_proj.bias", "time_mlp_out.weight"} < set(files)
    only_head = {HEAD if name == EMBEDDING else name: tensor for name, tensor in files.items()}
    unused = {"paligemma_with_expert.gemma_expert.lm_head.weight": torch.ones(51, 14)}
    for variant in [
        load_file(tmp_path / "theirs/model.safetensors"),
        files | unused | {HEAD: files[EMBEDDING].clone()},
        {f"model.{name}": tensor for name, tensor in (only_head | unused).items()},
        {name.replace("tower.", "tower.vision_model."): t for name, t in only_head.items()},
    ]:
        torch.testing.assert_close(loaded(variant, tmp_path).state_dict(), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"time_mlp_in.bias": None}, "expert.time_mlp_in.bias is missing"),
        ({EMBEDDING: None}, "vlm.embedding.weight is missing"),
        ({"state_proj.weight": torch.ones(2)}, "state_proj.weight has no place"),
        ({"action_out_proj.bias": torch.ones(7)}, r"is \(7,\), not \(5,\)"),
        ({HEAD: torch.ones(51, 20)}, "lm_head.weight differs from"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(files, tmp_path, change, complaint):
    broken = {name: tensor for name, tensor in (files | change).items() if tensor is not None}
    with pytest.raises(RobomillError, match=complaint):
        loaded(broken, tmp_path, vla_blueprint(expert=EXPERT))


def test_an_export_of_our_own_loads(tmp_path):
    weights = build_model(BLUEPRINT_5).state_dict()
    write_json(tmp_path / BLUEPRINT, plain(BLUEPRINT_5))
    torch.testing.assert_close(loaded(weights, tmp_path).state_dict(), weights, rtol=0, atol=0)
