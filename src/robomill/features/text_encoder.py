"""T5 and UMT5 embeddings, as the video models were trained on them."""

from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForTextEncoding, AutoTokenizer
from transformers.utils import logging

from robomill.errors import RobomillError, some
from robomill.features.device import best_device


class TextEncoder:
    def __init__(self, folder: Path, length: int) -> None:
        logging.set_verbosity_error()  # a T5 file's unused decoder is no news
        logging.disable_progress_bar()
        self._length = length
        self._tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True)
        model, report = AutoModelForTextEncoding.from_pretrained(
            folder,
            dtype=torch.float32,
            use_safetensors=True,
            local_files_only=True,
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise RobomillError(f"{folder} lacks the weights {some(report['missing_keys'])}.")
        self._model = model.to(best_device()).eval()

    def count_tokens(self, prompt: str) -> int:
        ids = self._tokenizer(prompt).input_ids
        if unknown := ids.count(self._tokenizer.unk_token_id):
            print(
                f"Warning: the tokenizer of text.encoder cannot spell {unknown} parts of "
                f"{prompt[:200]!r}. Prompts that differ only there get one embedding."
            )
        return len(ids)

    @torch.no_grad()
    def encode(self, prompt: str) -> NDArray[np.float16]:
        """Length x channels, zero after the prompt's end.

        One prompt at a time and unpadded, so that its bits do not depend on the other prompts.
        """
        ids = self._tokenizer(prompt, truncation=True, max_length=self._length).input_ids
        states = self._model(torch.tensor([ids], device=self._model.device)).last_hidden_state[0]
        embedding = torch.nn.functional.pad(states, (0, 0, 0, self._length - len(ids))).half()
        if not embedding.isfinite().all():
            raise RobomillError(f"The text encoder gave non-finite values for {prompt!r}.")
        return embedding.cpu().numpy()
