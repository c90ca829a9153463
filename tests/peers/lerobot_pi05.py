"""Has LeRobot 0.7.1's pi0.5 load what `export.lerobot` writes. Exits with 1 if its actions differ.

This runs outside CI, in the environment of docs/lerobot.md, on an export of plain pi0.5:

    ../peer/bin/python tests/peers/lerobot_pi05.py EXPORT

LeRobot builds only the published size. For a smaller export, the script changes the sizes that
LeRobot's constructor has fixed, and nothing else; and it compares the names and shapes at the
published size apart. Noise is added to a copy of such an export's weights, so that every input
matters even if it was hardly trained.
"""

import shutil
import sys
import tempfile
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies import make_pre_post_processors, prepare_observation_for_inference
from lerobot.policies.pi05 import modeling_pi05 as theirs
from PIL import Image
from safetensors.torch import load_file, save_file

from robomill.config.compose import compose_experiment
from robomill.inference.export import open_export
from robomill.inference.lerobot_export import STATE, as_lerobot, write_lerobot
from robomill.inference.lerobot_wiring import lerobot_camera
from robomill.models.base import build_model
from robomill.models.diffusion import draws

TASK = "put the_block in the <eos> bin"
TOLERANCES = {"at training size": 1e-4, "as recorded": 2e-3}
"""As a share of each channel's recorded range. LeRobot does not round what it has resized."""


def sized_like(model):
    """Returns a context in which LeRobot builds the sizes of our model's config."""
    build_vlm, build_expert = (
        theirs.PaliGemmaForConditionalGenerationWithPiGemma,
        theirs.PiGemmaForCausalLM,
    )

    def gemma(variant):
        part = model if variant == "gemma_2b" else model.expert
        sizes = part.width, model.layers, part.ffn_width, model.heads, 1, model.head_size
        return theirs.GemmaConfig(*sizes)

    def vlm(config):
        vision, own = config.vision_config, model.vision
        vision.hidden_size, vision.intermediate_size = own.width, own.ffn_width
        vision.num_hidden_layers, vision.num_attention_heads = own.layers, own.heads
        vision.patch_size, vision.projection_dim = own.patch, model.width
        config.text_config.vocab_size = model.vocabulary
        return build_vlm(config=config)

    def expert(config):
        config.vocab_size = model.vocabulary
        return build_expert(config=config)

    stack = ExitStack()
    stack.enter_context(patch.object(theirs, "get_gemma_config", gemma))
    stack.enter_context(patch.object(theirs, build_vlm.__name__, vlm))
    stack.enter_context(patch.object(theirs, build_expert.__name__, expert))
    return stack


def perturbed_copy(export, out):
    shutil.copytree(export, out, ignore=shutil.ignore_patterns("checksums.json", "lerobot"))
    torch.manual_seed(0)
    weights = load_file(export / "model.safetensors")
    noisy = {n: w + torch.randn_like(w) * 0.5 / w.shape[-1] ** 0.5 for n, w in weights.items()}
    save_file(noisy, out / "model.safetensors")
    return out


def has_published_shapes(blueprint, folder):
    """Compares our tensors at the published size with those of LeRobot's model, unchanged."""
    model = compose_experiment(["experiment=robocasa_pi05"]).experiment.model
    clip = blueprint.samples.clip
    clip = replace(clip, frames=replace(clip.frames, height=224, width=224))
    full = replace(blueprint, model=model, samples=replace(blueprint.samples, clip=clip))
    config = PreTrainedConfig.from_pretrained(folder)
    config.image_resolution, config.device = (224, 224), "meta"
    with torch.device("meta"):
        policy = theirs.PI05Policy(config)
        written = as_lerobot(build_model(full).state_dict(), blueprint.action_channels)
    written, wanted = policy._convert_openpi_state_dict(written), policy.state_dict()
    print(f"At the published size, LeRobot has {len(wanted)} tensors, and gets {len(written)}.")
    return {n: t.shape for n, t in written.items()} == {n: t.shape for n, t in wanted.items()}


def load(folder):
    """Loads as LeRobot's commands do. Its loader raises nothing, and prints how it went."""
    config = PreTrainedConfig.from_pretrained(folder, cli_overrides=["--dtype=float32"])
    with redirect_stdout(StringIO()) as said:
        policy = theirs.PI05Policy.from_pretrained(folder, config=config)
    if "All keys loaded successfully" not in said.getvalue():
        sys.exit(said.getvalue())
    return policy, *make_pre_post_processors(config, pretrained_path=folder)


def observe(ours, random, shape):
    """Makes up a state within the recorded range, and smooth images with fine noise on them."""
    recordings, samples = ours.checks.recordings, ours.processor.samples
    state = random.uniform(recordings.state.min, recordings.state.max).astype(np.float32)
    observation = {samples.state.column: state}
    for camera in samples.clip.cameras:
        height, width = shape or recordings.cameras[camera].shapes[0]
        coarse = Image.fromarray(random.integers(0, 190, (6, 6, 3), np.uint8))
        smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC)).clip(0, 190)
        observation[camera] = smooth + random.integers(0, 64, smooth.shape, np.uint8)
    return observation


def difference(ours, lerobot, observation, seed):
    """Returns the largest difference between both chunks, as a share of a channel's range."""
    (policy, before, after), samples = lerobot, ours.processor.samples
    (steps, channels), normal, drawn = ours.processor.actions_shape, draws.normal, []

    def without_padding(*arguments):
        noise = normal(*arguments)
        noise[..., channels:] = 0
        drawn.append(noise[:, 0, :, :channels].clone())
        return noise

    with patch.object(draws, "normal", without_padding):
        expected = ours.predict(observation | {"task": TASK}, seed=seed)[samples.actions.column]
    frame = {lerobot_camera(camera): observation[camera] for camera in samples.clip.cameras[::-1]}
    frame[STATE] = observation[samples.state.column]
    batch = before(prepare_observation_for_inference(frame, torch.device("cpu"), TASK))
    found = after(policy.predict_action_chunk(batch, noise=drawn[0]))[0].numpy()
    assert found.shape == (steps, channels)
    recorded = ours.checks.recordings.actions
    span = np.subtract(recorded.max, recorded.min)
    return float((np.abs(found - expected) / np.where(span > 0, span, 1)).max())


def main(export, scratch):
    if not (export / "lerobot").is_dir():
        export = perturbed_copy(export, scratch / "export")
    ours = open_export(export, device="cpu", strict=False)
    blueprint, folder = ours.pipeline.blueprint, export / "lerobot"
    if folder.is_dir():
        lerobot, agrees = load(folder), True
    else:
        write_lerobot(export, ours.settings)
        agrees = has_published_shapes(blueprint, folder)
        with sized_like(blueprint.model):
            lerobot = load(folder)
    random, size = np.random.default_rng(0), blueprint.samples.clip.frames
    (resizing,) = [s for s in lerobot[1].steps if getattr(s, "resize_size", None)] or [None]
    for name, tolerance in TOLERANCES.items():
        inner = resizing.resize_size if resizing else (size.height, size.width)
        shape = tuple(inner) if name == "at training size" else None
        worst = max(difference(ours, lerobot, observe(ours, random, shape), n) for n in range(3))
        print(f"Images {name}: the actions differ by {worst:.1e} of their range.")
        agrees &= worst <= tolerance
    return 0 if agrees else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(sys.argv[1]), Path(scratch)))
