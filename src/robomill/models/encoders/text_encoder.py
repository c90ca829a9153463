"""Computes T5 and UMT5 embeddings, as the video models were trained on them."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForTextEncoding,
    AutoTokenizer,
    PreTrainedConfig,
    UMT5Config,
)
from transformers.utils import logging

from robomill.config.language import has_words
from robomill.config.step_settings import MODEL_CONFIG
from robomill.launch.device import best_device
from robomill.models.weight_files import read_weights, renamed, require_loadable
from robomill.utils.errors import RobomillError, format_list, raise_if_machine_fault
from robomill.utils.files import read_json

TABLE = ("shared.weight", "encoder.embed_tokens.weight")
"""The token embeddings' two names, of which a file may have either."""
SPARE_TOKENS = 512
"""How far the embedding table and its tokenizer may differ in size, by padding and sentinels."""
# From Wan's names to transformers', applied in order.
WAN_UMT5_RENAMES = {
    r"^token_embedding\.": "shared.",
    r"^norm\.": "encoder.final_layer_norm.",
    r"^blocks\.": "encoder.block.",
    r"\.norm1\.": ".layer.0.layer_norm.",
    r"\.attn\.": ".layer.0.SelfAttention.",
    r"\.pos_embedding\.embedding\.": ".layer.0.SelfAttention.relative_attention_bias.",
    r"\.norm2\.": ".layer.1.layer_norm.",
    r"\.ffn\.gate\.0\.": ".layer.1.DenseReluDense.wi_0.",  # the one that goes through the GELU
    r"\.ffn\.fc1\.": ".layer.1.DenseReluDense.wi_1.",
    r"\.ffn\.fc2\.": ".layer.1.DenseReluDense.wo.",
}


def check_text_encoder(folder: Path) -> None:
    """Raises unless the weights' names and shapes and the tokenizer fit. No weight is read."""
    _open(folder)


class TextEncoder:
    """A frozen T5 or UMT5 encoder in fp32, which pads or cuts prompts to `length` tokens."""

    def __init__(
        self, folder: Path, length: int, device: torch.device | None = None, share: float = 0.9
    ) -> None:
        """Fills at most `share` of a GPU's free memory, and gives the same bits with any.

        The embedding table stays in its mapped file. So does each block for which there is no
        room, and it is then copied to the GPU for each prompt.
        """
        self._length = length
        self._tokenizer, model, weights = _open(folder)
        self._device = device = device or best_device()
        model.requires_grad_(False).load_state_dict(weights, assign=True)
        self._model = model.eval()
        room = share * _free_bytes(device)
        for part in (model.encoder.final_layer_norm, *model.encoder.block):
            room -= torch.float32.itemsize * sum(weight.numel() for weight in part.parameters())
            if room < 0:
                _load_for_each_call(part, device)
            else:
                part.to(device).float()

    def count_tokens(self, prompt: str) -> int:
        """Returns the prompt's length before truncation, including special tokens."""
        return len(self._tokenizer(prompt).input_ids)

    def unspelled_words(self, prompt: str) -> list[str]:
        """Lists the words with no letter that the tokenizer knows, which all embed the same."""
        return [
            word
            for word in prompt.split()
            if not word.isascii()
            and has_words(word)
            and not has_words(
                self._tokenizer.decode(self._tokenizer(word).input_ids, skip_special_tokens=True)
            )
        ]

    @torch.no_grad()
    def encode(self, prompt: str) -> NDArray[np.float16]:
        """Returns the prompt's embedding as length x channels, with zeros after its end.

        Prompts run one at a time and unpadded, so that the bits do not depend on other prompts.
        """
        ids = self._tokenizer(prompt, truncation=True, max_length=self._length).input_ids
        tokens = self._model.get_input_embeddings()(torch.tensor([ids])).to(self._device).float()
        states = self._model(inputs_embeds=tokens).last_hidden_state[0]
        embedding = torch.nn.functional.pad(states, (0, 0, 0, self._length - len(ids))).half()
        if not embedding.isfinite().all():
            raise RobomillError(f"The text encoder gave non-finite values for {prompt!r}.")
        return embedding.cpu().numpy()


def _free_bytes(device: torch.device) -> float:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else math.inf


def _load_for_each_call(module: nn.Module, device: torch.device) -> None:
    """Gives a module fp32 weights on the device only while it runs."""
    stored = {weight: weight.data for weight in module.parameters()}

    def load(*_: object) -> None:
        for weight, values in stored.items():
            weight.data = values.to(device).float()

    def unload(*_: object) -> None:
        for weight, values in stored.items():
            weight.data = values

    module.register_forward_pre_hook(load)
    module.register_forward_hook(unload, always_call=True)


def _open(folder: Path) -> tuple[Any, Any, dict[str, Tensor]]:
    """Returns the tokenizer, the model on the meta device, and the mapped weights that fit it."""
    logging.set_verbosity_error()
    weights = read_weights(folder)
    if is_wan_umt5(weights):
        config, weights = convert_wan_umt5(weights)
    else:
        config = _read_config(folder, weights)
    weights = {n: t for n, t in weights.items() if not n.startswith(("decoder.", "lm_head."))}
    if tables := [weights[name] for name in TABLE if name in weights]:
        weights |= dict.fromkeys(TABLE, tables[0])
    with torch.device("meta"):
        model = AutoModelForTextEncoding.from_config(
            config, dtype=torch.float32, trust_remote_code=False
        )
    require_loadable(model, weights, f"text.encoder is not a whole {config.model_type} encoder.")
    return _read_tokenizer(folder, config), model, weights


def _read_config(folder: Path, weights: dict[str, Tensor]) -> PreTrainedConfig:
    config = read_json(folder / MODEL_CONFIG) if (folder / MODEL_CONFIG).exists() else {}
    if config.get("model_type") not in ("t5", "mt5", "umt5"):
        raise RobomillError(
            f"text.encoder holds {format_list(weights, 3)}, with "
            f"model_type={config.get('model_type')}. Name Wan's original UMT5 file, or a T5 or "
            f"UMT5 with its {MODEL_CONFIG}."
        )
    # Such keys can name a kernel on the Hub, which transformers would download and run.
    return AutoConfig.for_model(**{k: v for k, v in config.items() if "implementation" not in k})


def _read_tokenizer(folder: Path, config: PreTrainedConfig) -> Any:
    advice = "Name the folder of the encoder's own tokenizer in text.encoder.folders."
    # Without either, transformers makes up a tokenizer that knows no word.
    if not any((folder / name).exists() for name in ("tokenizer.json", "spiece.model")):
        raise RobomillError(f"text.encoder has no tokenizer.json or spiece.model. {advice}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=config, local_files_only=True, trust_remote_code=False
        )
    except Exception as error:  # the tokenizers library raises the bare class
        raise_if_machine_fault(folder)
        raise RobomillError(f"text.encoder's tokenizer is damaged ({error}). {advice}") from None
    if abs(config.vocab_size - len(tokenizer)) > SPARE_TOKENS:
        raise RobomillError(
            f"text.encoder has embeddings for {config.vocab_size} tokens, "
            f"but a tokenizer of {len(tokenizer)}. {advice}"
        )
    return tokenizer


def is_wan_umt5(weights: dict[str, Tensor]) -> bool:
    """Returns whether the weights have the names of Wan's original UMT5 file."""
    return "token_embedding.weight" in weights


def convert_wan_umt5(weights: dict[str, Tensor]) -> tuple[PreTrainedConfig, dict[str, Tensor]]:
    """Infers a UMT5 config from Wan's tensors, and renames them for transformers.

    What no shape reveals (the GELU, the norms' epsilon, the maximum distance) keeps its default.
    """

    def shape(name: str) -> tuple[int, ...]:
        if name not in weights:
            raise RobomillError(f"text.encoder is not Wan's UMT5 encoder: it has no {name}.")
        return weights[name].shape

    tokens, width = shape("token_embedding.weight")
    buckets, heads = shape("blocks.0.pos_embedding.embedding.weight")
    sizes = {
        "vocab_size": tokens,
        "d_model": width,
        "d_kv": shape("blocks.0.attn.q.weight")[0] // heads,
        "d_ff": shape("blocks.0.ffn.fc1.weight")[0],
        "num_layers": len({name.split(".")[1] for name in weights if name.startswith("blocks.")}),
        "num_heads": heads,
        "relative_attention_num_buckets": buckets,
    }
    return UMT5Config.from_dict(sizes), renamed(weights, WAN_UMT5_RENAMES)
