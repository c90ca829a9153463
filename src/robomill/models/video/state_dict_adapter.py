"""Loads a checkpoint strictly, and adapts it to a model with more views, streams or actions."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from robomill.config.model import Blueprint
from robomill.models.base import Origin, Published, require_fit
from robomill.models.inherited import Axis, inherit, is_trained
from robomill.models.layers.transformer import Transformer
from robomill.models.video.config import StreamChannels, VideoModelConfig
from robomill.models.video.network import (
    channels_of,
    published_channels,
    ranges,
    video_config,
)
from robomill.models.weight_files import read_weights, renamed
from robomill.utils.errors import RobomillError, format_list
from robomill.utils.files import read_json

# Each table is applied in order. It maps both the original names and diffusers' to ours.
ATTENTION = {
    r"\.attn1\.": ".self_attn.",
    r"\.attn2\.": ".cross_attn.",
    r"\.(?:to_([qkv])|([qkv])_proj)\.": r".\1\2.",
    r"\.(?:to_out\.0|output_proj)\.": ".o.",
    r"\.([qk])_norm\.": r".norm_\1.",
}
WAN = {
    r"^(?:model\.)?(?:diffusion_model\.)?": "",
    r"^patch_embedding": "inputs.0",
    r"^(?:head\.modulation|scale_shift_table)": "heads.0.modulation",
    r"^(?:head\.head|proj_out)": "heads.0.linear",
    r"^condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"^condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"^condition_embedder\.time_proj": "time_projection.1",
    r"^time_": "times.0.",
    r"^(?:img_emb\.proj|condition_embedder\.image_embedder)": "no_image",
    r"^no_image\.norm1": "no_image.0",
    r"^no_image\.ff\.net\.0\.proj": "no_image.1",
    r"^no_image\.ff\.net\.2": "no_image.3",
    r"^no_image\.norm2": "no_image.4",
    r"scale_shift_table": "modulation",
    r"\.(?:cross_attn\.v_img|attn2\.add_v_proj)": ".image_values",
    r"\.(?:cross_attn\.k_img|attn2\.add_k_proj)": ".image_keys",
    r"\.(?:cross_attn\.norm_k_img|attn2\.norm_added_k)": ".image_key_norm",
    r"\.norm2\.": ".norm3.",
    r"\.ffn\.net\.0\.proj\.": ".ffn.0.",
    r"\.ffn\.net\.2\.": ".ffn.2.",
} | ATTENTION
COSMOS = {
    r"^net(?:_ema)?\.": "",
    r"^(?:x_embedder\.proj\.1|patch_embed\.proj)": "inputs.0",
    r"^(?:t_embedder\.1|time_embed\.t_embedder)\.linear_1": "times.0.modulation.0",
    r"^(?:t_embedder\.1|time_embed\.t_embedder)\.linear_2": "times.0.modulation.2",
    r"^(?:t_embedding_norm|time_embed\.norm)": "times.0.norm",
    r"^(?:final_layer\.adaln_modulation\.|norm_out\.linear_)": "heads.0.modulation.",
    r"^(?:final_layer\.linear|proj_out)": "heads.0.linear",
    r"^transformer_blocks": "blocks",
    r"\.adaln_modulation_(\w+)\.": r".\1_modulation.",
    r"\.norm1\.linear_": ".self_attn_modulation.",
    r"\.norm2\.linear_": ".cross_attn_modulation.",
    r"\.norm3\.linear_": ".mlp_modulation.",
    r"\.(?:mlp\.layer1|ff\.net\.0\.proj)\.": ".mlp.0.",
    r"\.(?:mlp\.layer2|ff\.net\.2)\.": ".mlp.2.",
} | ATTENTION
NO_WEIGHTS = re.compile(r"^(?:net(?:_ema)?\.)?(?:accum_|pos_embedder\.)|_extra_state$")
"""Matches the counters, RoPE tables and Transformer Engine state in NVIDIA's files."""
OF_A_VIEW = re.compile(r"transformer\.(inputs|times|heads)\.(\d+)\.(.+)")
OF_ACTIONS = ("action_", "transformer.extra_head.", "place_gain")
ADDED = (*OF_ACTIONS, "transformer.view_embeddings.", "place_embedding")
"""The prefixes of tensors that a checkpoint may lack, which keep their fresh initialization."""
ZERO_AT_FIRST = ("action_embedding.out.", "transformer.extra_head.linear.")


@dataclass(frozen=True)
class Checkpoint:
    """Pretrained weights under the world model's names, before they are adapted."""

    folder: Path
    tensors: dict[str, Tensor]
    """They are memory-mapped, and read only as they are used."""
    names: dict[str, str]
    """Each tensor's name in the files."""
    channels: StreamChannels
    unused: dict[str, str]
    """The files' tensors that are left out, each with the reason."""


def read_checkpoint(folder: Path, blueprint: Blueprint) -> Checkpoint:
    """Reads published or robomill-trained weights, without those in `model.surgery.unused`."""
    config = video_config(blueprint)
    own = inherit(folder, blueprint, _action_axes) if is_trained(folder) else None
    tensors, unused = {}, {}
    for name, tensor in (own.tensors if own else read_weights(folder)).items():
        if any(fnmatch(name, p) or fnmatch(name, f"{p}.*") for p in config.surgery.unused):
            unused[name] = "listed in model.surgery.unused"
        elif not NO_WEIGHTS.search(name):
            tensors[name] = tensor
    if own:
        return Checkpoint(folder, tensors, own.sources, channels_of(own.blueprint), unused)
    if any(name.startswith("net.") for name in tensors):  # NVIDIA's loader takes these too
        for name in [name for name in tensors if name.startswith("net_ema.")]:
            unused[name] = "the EMA; model.surgery.unused=[net] takes it in place of net"
            del tensors[name]

    ours, names = as_transformer(tensors, folder, config, published_outline(blueprint))
    for name in [name for name in names if ".image_key" in name]:
        unused[names.pop(name)] = "keys among equal image tokens change nothing"
    return Checkpoint(
        folder,
        {f"transformer.{name}": ours[name] for name in names},
        {f"transformer.{name}": theirs for name, theirs in names.items()},
        published_channels(config.backbone, blueprint.samples.clip.codec.channels),
        unused,
    )


def as_transformer(
    tensors: dict[str, Tensor], folder: Path, config: VideoModelConfig, wanted: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Renames published tensors for `Transformer`, and checks that they fit `wanted` exactly.

    Returns the tensors and their names in the files, both keyed by the new names.
    """
    _check_settings(folder, config)
    renames = COSMOS if config.backbone == "cosmos" else WAN
    names = renamed({name: name for name in tensors}, renames)
    ours = {name: in_our_order(name, tensors[theirs], config) for name, theirs in names.items()}
    require_fit(wanted, {name: tensor.shape for name, tensor in ours.items()}, folder)
    return ours, names


def published_outline(blueprint: Blueprint) -> dict[str, Tensor]:
    """Returns the state dict of the model before surgery, on the meta device."""
    config = video_config(blueprint)
    channels = published_channels(config.backbone, blueprint.samples.clip.codec.channels)
    with torch.device("meta"):
        transformer = Transformer(
            config,
            in_channels=sum(channels.inputs.values()) * config.patch**2,
            out_channels=sum(channels.outputs.values()) * config.patch**2,
            text_channels=blueprint.text_channels,
        )
    outline = transformer.state_dict()
    for number in range(config.layers if config.backbone == "wan_control" else 0):
        block = f"blocks.{number}"
        outline[f"{block}.image_keys.weight"] = outline[f"{block}.image_values.weight"]
        for name in ("image_keys.bias", "image_key_norm.weight"):
            outline[f"{block}.{name}"] = outline[f"{block}.image_values.bias"]
    return outline


def in_our_order(name: str, tensor: Tensor, config: VideoModelConfig) -> Tensor:
    """Reorders a published input projection from channel-major to position-major patches."""
    if name != "inputs.0.weight" or tensor[0].numel() % config.patch**2:
        return tensor
    return tensor.reshape(len(tensor), -1, config.patch**2).transpose(1, 2).flatten(1)


def _check_settings(folder: Path, config: VideoModelConfig) -> None:
    path = folder / "config.json"
    stated = read_json(path) if path.exists() else {}
    for key, ours, theirs in [
        ("heads", config.heads, stated.get("num_attention_heads", stated.get("num_heads"))),
        ("rope_scale", config.rope_scale, stated.get("rope_scale")),
    ]:
        if theirs is not None and not torch.tensor(ours).float().allclose(
            torch.tensor(theirs).float(), atol=1e-3
        ):
            raise RobomillError(f"model.{key}={ours}, but {path} has {theirs}.")


def _action_axes(blueprint: Blueprint) -> dict[str, Axis]:
    clip, channels = blueprint.samples.clip, blueprint.action_channels
    if not channels:
        return {}
    actions, window = video_config(blueprint).actions, clip.window
    steps = window.frame_step * clip.codec.time_stride
    return {
        "action_embedding.hidden.weight": Axis(
            1,
            actions.pad_to or channels,
            runs=(1, actions.octaves, actions.octaves),
            others=1,
            repeats=window.action_steps if actions.span == "chunk" else steps,
        ),
        "action_tokens.input.weight": Axis(1, channels, others=2),
        "transformer.extra_head.linear.weight": Axis(0, channels),
        "transformer.extra_head.linear.bias": Axis(0, channels),
    }


def adapt_state_dict(
    checkpoint: Checkpoint, blueprint: Blueprint, wanted: Mapping[str, Tensor]
) -> Published:
    """Fits a checkpoint to the shapes of `wanted`, by the rules in `model.surgery`."""
    surgeon = _Surgeon(checkpoint, blueprint)
    for name, like in wanted.items():
        surgeon.start(name, like)
    shapes = {name: tensor.shape for name, tensor in (surgeon.left | surgeon.tensors).items()}
    needed = {n: like for n, like in wanted.items() if n in shapes or not n.startswith(ADDED)}
    try:
        require_fit(needed, shapes, checkpoint.folder)
    except RobomillError as error:
        raise RobomillError(f"{error} See model.surgery.unused and model.surgery.fresh.") from None
    return Published(surgeon.tensors, surgeon.origins + surgeon.unused_streams() + surgeon.unused)


class _Surgeon:
    def __init__(self, checkpoint: Checkpoint, blueprint: Blueprint) -> None:
        config = video_config(blueprint)
        self._checkpoint = checkpoint
        self._rules = config.surgery
        self._places = config.patch**2
        self._channels = channels_of(blueprint)
        self.tensors: dict[str, Tensor] = {}
        self.origins: list[Origin] = []
        self.unused = [Origin(name, "unused", why) for name, why in checkpoint.unused.items()]
        self.left: dict[str, Tensor] = {}
        """The checkpoint's tensors that have not been assigned yet."""
        for name, tensor in checkpoint.tensors.items():
            if self._is_fresh(name):
                self.unused.append(Origin(name, "unused", "listed in model.surgery.fresh"))
            else:
                self.left[name] = tensor
        for stream, other in self._rules.copy.items():
            if stream not in self._channels.inputs or other not in checkpoint.channels.inputs:
                raise RobomillError(
                    f"model.surgery.copy.{stream}={other}: the model has the streams "
                    f"{format_list(self._channels.inputs)}, and the checkpoint "
                    f"{format_list(checkpoint.channels.inputs)}."
                )

    def start(self, name: str, like: Tensor) -> None:
        view = OF_A_VIEW.fullmatch(name)
        if name in self.left:
            self._load(name, self.left.pop(name), f"{view[1]} {view[3]}" if view else "")
        elif view and view[2] != "0":
            self._start_view(name, like, view[1], int(view[2]), view[3])
        else:
            self.origins.append(
                Origin(name, "zero" if name.startswith(ZERO_AT_FIRST) else "new", "")
            )

    def unused_streams(self) -> list[Origin]:
        """Lists the dropped input streams. Dropping one equals feeding zeros, as padding gets."""
        theirs, ours = self._checkpoint.channels.inputs, self._channels.inputs
        lost = [name for name in theirs if name not in ours]
        for name in lost:
            if name != "padding" and name not in self._rules.unused:
                raise RobomillError(
                    f"{self._checkpoint.folder} takes the stream {name}, and the model does not. "
                    "If that is meant, list it in model.surgery.unused."
                )
        return [Origin(f"the stream {name}", "unused", "as if it were zero") for name in lost]

    def _is_fresh(self, name: str) -> bool:
        view, fresh = OF_A_VIEW.fullmatch(name), self._rules.fresh
        is_later_view = bool(view and view[2] != "0") or ".view_embeddings." in name
        return ("views" in fresh and is_later_view) or (
            "actions" in fresh and name.startswith(OF_ACTIONS)
        )

    def _load(self, name: str, tensor: Tensor, kind: str) -> None:
        theirs, ours = self._checkpoint.channels, self._channels
        if kind == "inputs weight":
            self.tensors[name] = self._by_stream(name, tensor.T, theirs.inputs, ours.inputs).T
        elif kind.startswith("heads linear."):
            self.tensors[name] = self._by_stream(name, tensor, theirs.outputs, ours.outputs)
        else:
            self.tensors[name] = tensor
            self.origins.append(Origin(name, "load", self._checkpoint.names[name]))

    def _by_stream(
        self, name: str, tensor: Tensor, theirs: dict[str, int], ours: dict[str, int]
    ) -> Tensor:
        """Remaps the first axis, which runs over patch positions, and within each over channels."""
        old, had = tensor.unflatten(0, (self._places, -1)), ranges(theirs)
        new = old.new_zeros(self._places, sum(ours.values()), *old.shape[2:])
        copies = cast(dict[str, str], self._rules.copy)
        for stream, span in ranges(ours).items():
            loads = stream in had and stream not in self._rules.fresh
            source = stream if loads else copies.get(stream)
            part = f"{name}[{stream} {span.start}:{span.stop}]"
            if source not in had:
                self.origins.append(Origin(part, "zero", ""))
                continue
            if theirs[source] != ours[stream]:
                raise RobomillError(
                    f"The stream {stream} has {ours[stream]} channels, and cannot start from the "
                    f"checkpoint's {source}, which has {theirs[source]}."
                )
            new[:, span] = old[:, had[source]]
            taken = (
                f"{self._checkpoint.names[name]}[{source} {had[source].start}:{had[source].stop}]"
            )
            self.origins.append(Origin(part, "load" if loads else "copy", taken))
        return new.flatten(0, 1)

    def _start_view(self, name: str, like: Tensor, part: str, view: int, rest: str) -> None:
        other = f"transformer.{part}.{view - 1 if self._rules.views == 'previous' else 0}.{rest}"
        if other not in self.tensors:  # it is reported as missing later
            return
        # Zeros in two layers in a row would never get a gradient, so only projections get them.
        if self._rules.views == "zero" and (part == "inputs" or rest.startswith("linear.")):
            self.tensors[name] = self.tensors[other].new_zeros(like.shape)
            self.origins.append(Origin(name, "zero", ""))
        else:
            self.tensors[name] = self.tensors[other]
            self.origins.append(Origin(name, "copy", other))
