"""Loads a Wan transformer that diffusers saved."""

import re
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from robomill.errors import RobomillError
from robomill.files import read_json
from robomill.models.layers.wan import WanTransformer

# From diffusers' names to the original ones, applied in order.
RENAMES = {
    r"^scale_shift_table": "head.modulation",
    r"^proj_out": "head.head",
    r"^condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"^condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"^condition_embedder\.time_proj": "time_projection.1",
    r"scale_shift_table": "modulation",
    r"\.attn1\.": ".self_attn.",
    r"\.attn2\.": ".cross_attn.",
    r"\.to_([qkv])\.": r".\1.",
    r"\.to_out\.0\.": ".o.",
    r"\.norm2\.": ".norm3.",
    r"\.ffn\.net\.0\.proj\.": ".ffn.0.",
    r"\.ffn\.net\.2\.": ".ffn.2.",
}


def from_diffusers(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    ours = {}
    for name, tensor in tensors.items():
        for pattern, replacement in RENAMES.items():
            name = re.sub(pattern, replacement, name)
        # A convolution there, with channels first. Our tokens have them last, in and out.
        ours[name] = tensor.movedim(1, -1).flatten(1) if tensor.ndim == 5 else tensor
    return ours


def read_published(folder: Path, transformer: WanTransformer) -> dict[str, Tensor]:
    """A folder's tensors under our names. They are mapped, and read only as they are used."""
    heads = read_json(folder / "config.json").get("num_attention_heads")
    if heads != transformer.heads:  # the one size that no tensor's shape gives away
        raise RobomillError(f"model.heads={transformer.heads}, but {folder} has {heads}.")
    files = (load_file(path) for path in sorted(folder.glob("*.safetensors")))
    return from_diffusers({name: tensor for file in files for name, tensor in file.items()})
