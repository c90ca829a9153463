"""Writes what LeRobot reads of an export: any policy's config, and pi0.5 in LeRobot's layout."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from torch import Tensor

from robomill.checkpoint.blueprint import read_blueprint
from robomill.checkpoint.format import map_file
from robomill.config.data import MAIN
from robomill.config.export import LEROBOT, LEROBOT_CONFIG, TOKENIZER, WEIGHTS, ExportSettings
from robomill.config.model import Blueprint
from robomill.config.samples import LanguageInput
from robomill.data.language.tokens import TOKENIZER_FILE
from robomill.data.transforms.actions import Normalizer, anchored
from robomill.data.transforms.images import placement
from robomill.inference.lerobot_layout import DataFacts, data_faults, refusal
from robomill.inference.lerobot_wiring import lerobot_camera
from robomill.models.weight_files import renamed
from robomill.utils.files import write_json

STATE, ACTION, STATISTICS = "observation.state", "action", "normalizer.safetensors"
RESIZE = "image_crop_resize_processor"
NORMALIZATION = {"VISUAL": "IDENTITY", "STATE": "QUANTILES", "ACTION": "QUANTILES"}
CONSTANT_RADIUS = 2.0**60  # so wide that LeRobot maps any state to 0, as training did
NAMES = {
    r"\.blocks\.(\d+)\.([qkvo]_proj)": r".layers.\1.self_attn.\2",
    r"\.blocks\.(\d+)\.(gate|up|down)_proj": r".layers.\1.mlp.\2_proj",
    r"\.blocks\.": ".layers.",
    r"^vlm\.embedding\.": "paligemma.lm_head.",  # LeRobot copies it to the embedding
    r"^vlm\.vision\.": "paligemma.model.vision_tower.",
    r"^vlm\.projector\.": "paligemma.model.multi_modal_projector.linear.",
    r"^vlm\.": "paligemma.model.language_model.",
    r"^expert\.((action|time_mlp)_)": r"\1",
    r"^expert\.": "gemma_expert.model.",
    r"^(paligemma|gemma_expert)\.": r"paligemma_with_expert.\1.",
    r"^": "model.",
}
EXPERT_HEAD = "model.paligemma_with_expert.gemma_expert.lm_head.weight"
Json = dict[str, Any]


def write_lerobot(export: Path, settings: ExportSettings, execute: int | None = None) -> None:
    """Adds a folder that LeRobot loads as `pi05`, and that executes `execute` steps of a chunk.

    The model must have passed `require_lerobot_layout`.
    """
    blueprint, out = read_blueprint(export), export / LEROBOT
    language, chunk = blueprint.samples.language, blueprint.samples.clip.window.action_steps
    assert language and blueprint.action_channels
    if faults := list(data_faults(blueprint.samples, _data_facts(blueprint, settings))):
        raise refusal(faults)
    recorded = settings.recordings[MAIN].actions
    names = recorded.names if recorded else []
    relative = _relative(blueprint, names)
    out.mkdir()
    save_file(_statistics(blueprint), out / STATISTICS)
    weights = as_lerobot(map_file(export / WEIGHTS), blueprint.action_channels)
    save_file(weights, out / WEIGHTS, metadata={"format": "pt"})
    _write_tokenizer(export / TOKENIZER, out / TOKENIZER, language)
    inputs, outputs = _features(blueprint)
    size = blueprint.samples.clip.frames
    config = {
        "type": "pi05",
        "input_features": inputs,
        "output_features": outputs,
        "normalization_mapping": NORMALIZATION,
        "dtype": "bfloat16" if settings.precision == "bf16" else "float32",
        "chunk_size": chunk,
        "n_action_steps": execute or chunk,
        "max_action_dim": blueprint.action_channels,
        "num_inference_steps": settings.sampling.steps,
        "image_resolution": [size.height, size.width],
        "tokenizer_max_length": language.length,
        "action_feature_names": names or None,
        "use_relative_actions": relative["enabled"],
        "relative_exclude_joints": relative["exclude_joints"],
    }
    write_json(out / LEROBOT_CONFIG, config)
    tokenizer = _step("tokenizer_processor", max_length=language.length)
    before = [
        _step("rename_observations_processor", rename_map={}),
        _step("to_batch_processor"),
        *_resizing(blueprint, settings),
        _step("relative_actions_processor", **relative),
        _normalizing("normalizer_processor", inputs | outputs),
        _step("pi05_prepare_state_tokenizer_processor_step"),
        tokenizer | {"artifacts": {"tokenizer_name": TOKENIZER}},
        _step("device_processor", device="cpu"),
    ]
    after = [
        _normalizing("unnormalizer_processor", outputs),
        _step("absolute_actions_processor", enabled=relative["enabled"]),
        _step("device_processor", device="cpu"),
    ]
    for name, steps in {"policy_preprocessor": before, "policy_postprocessor": after}.items():
        write_json(out / f"{name}.json", {"name": name, "steps": steps})


def write_plugin_config(export: Path, channels: int, execute: int | None) -> None:
    """Lets LeRobot take a policy's export as `--policy.path`, through lerobot_policy_robomill."""
    config = {"type": "robomill", "output_features": _action(channels), "n_action_steps": execute}
    write_json(export / LEROBOT_CONFIG, config)


def as_lerobot(weights: dict[str, Tensor], channels: int) -> dict[str, Tensor]:
    """Renames pi0.5's tensors, and cuts off the channels that only pad the actions.

    LeRobot's sampler would follow the model's output in them, which no loss has trained. Without
    them, it samples as robomill does from noise that is 0 there.
    """
    tensors = renamed(weights, NAMES)
    into = "model.action_in_proj.weight"
    tensors[into] = tensors[into][:, :channels].contiguous()
    for name in ("model.action_out_proj.weight", "model.action_out_proj.bias"):
        tensors[name] = tensors[name][:channels]
    # LeRobot never runs the expert's head, but reports a failed load without it.
    shape = (len(weights["vlm.embedding.weight"]), len(tensors[into]))
    return tensors | {EXPERT_HEAD: torch.zeros(shape, dtype=torch.bfloat16)}


def _data_facts(blueprint: Blueprint, settings: ExportSettings) -> DataFacts:
    stats = {"action": blueprint.action_stats, "state": blueprint.state_stats}
    return DataFacts(
        flip=settings.recordings[MAIN].flip,
        rotating=[role for role, own in stats.items() if own and own.rotations],
        widths={role: len(own.mean) for role, own in stats.items() if own},
    )


def _features(blueprint: Blueprint) -> tuple[Json, Json]:
    clip = blueprint.samples.clip
    image = {"type": "VISUAL", "shape": [3, clip.frames.height, clip.frames.width]}
    inputs = {lerobot_camera(camera): image for camera in clip.cameras}  # in the order of the views
    inputs[STATE] = {"type": "STATE", "shape": [blueprint.state_channels]}
    return inputs, _action(blueprint.action_channels or 0)


def _action(channels: int) -> Json:
    return {ACTION: {"type": "ACTION", "shape": [channels]}}


def _statistics(blueprint: Blueprint) -> dict[str, Tensor]:
    """Gives the values that map to -1 and 1 as LeRobot's quantiles, whatever `normalizer.mode`."""
    columns = {
        ACTION: (blueprint.samples.actions, blueprint.action_stats),
        STATE: (blueprint.samples.state, blueprint.state_stats),
    }
    tensors = {}
    for key, (config, stats) in columns.items():
        assert config and stats
        center, radius = Normalizer(stats, config.normalizer, config.least_range).affine
        if key == STATE:
            radius = np.where(radius == 0, CONSTANT_RADIUS, radius)
        tensors[f"{key}.q01"] = torch.tensor(center - radius, dtype=torch.float32)
        tensors[f"{key}.q99"] = torch.tensor(center + radius, dtype=torch.float32)
    return tensors


def _relative(blueprint: Blueprint, names: list[str]) -> Json:
    """Configures relative actions. LeRobot keeps a channel absolute by a part of its name."""
    actions, channels = blueprint.samples.actions, blueprint.action_channels
    assert actions and channels
    if (
        not names
        or sum(one.lower() in other.lower() for one in names for other in names) > channels
    ):
        names = [f"[{channel}]" for channel in range(channels)]
    is_relative = anchored(channels, actions.anchors, None)
    absolute = [name for name, own in zip(names, is_relative, strict=True) if not own]
    return {"enabled": bool(actions.state), "exclude_joints": absolute, "action_names": names}


def _resizing(blueprint: Blueprint, settings: ExportSettings) -> list[Json]:
    """Shrinks the images with antialiasing and pads them, as training did.

    LeRobot's model would alias them. Its step takes one size for all cameras, so this is left out
    if they differ in aspect ratio.
    """
    clip, cameras = blueprint.samples.clip, settings.recordings[MAIN].cameras.values()
    boxes = set()
    for height, width in (shape for camera in cameras for shape in camera.shapes):
        (down, top), (across, left) = placement(height, width, clip.frames)
        boxes.add((top, left, round(height * down), round(width * across)))
    if len(boxes) != 1:
        return []
    top, left, height, width = boxes.pop()
    padding = [-top, -left, clip.frames.height, clip.frames.width]  # a crop beyond the edges pads
    crops = {lerobot_camera(camera): padding for camera in clip.cameras}
    return [_step(RESIZE, resize_size=[height, width]), _step(RESIZE, crop_params_dict=crops)]


def _step(name: str, **config: Any) -> Json:
    return {"registry_name": name, "config": config}


def _normalizing(name: str, features: Json) -> Json:
    return _step(name, features=features, norm_map=NORMALIZATION) | {"state_file": STATISTICS}


def _write_tokenizer(source: Path, out: Path, language: LanguageInput) -> None:
    """Writes a tokenizer for `AutoTokenizer` that starts a text with BOS, and adds nothing else."""
    tokenizer = Tokenizer.from_file(str(source / TOKENIZER_FILE))
    tokenizer.post_processor = TemplateProcessing(
        single=[language.bos, "$A"],
        special_tokens=[(language.bos, tokenizer.token_to_id(language.bos))],
    )
    out.mkdir()
    tokenizer.save(str(out / TOKENIZER_FILE))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "split_special_tokens": True}
    write_json(out / "tokenizer_config.json", config | {"pad_token": language.eos})
