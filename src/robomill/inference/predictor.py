"""A trained model with its codec: given frames in, video out. Evaluation and exports share it."""

from pathlib import Path

import torch
from torch import Tensor

from robomill.config.model import Blueprint
from robomill.config.training import SamplingConfig
from robomill.errors import RobomillError
from robomill.features.codecs import load_codec
from robomill.models.model import Batch, build_model
from robomill.store.prompts import Embeddings
from robomill.training.checkpoint import load_weights


class Predictor:
    def __init__(
        self,
        blueprint: Blueprint,
        sampling: SamplingConfig,
        *,
        weights: Path,
        codec: Path,
        negative: Path | None,
        device: torch.device,
    ) -> None:
        """`negative` is the folder with the negative prompt's embedding, if sampling is guided."""
        self.device = device
        self.codec = load_codec(blueprint.samples.clip.codec, codec).to(device)
        self._model = build_model(blueprint)
        load_weights(self._model, weights)
        self._model.to(device).eval()
        self._sampling = sampling
        self._given = blueprint.samples.clip.window.given
        self._negative = None
        if negative:
            self._negative = torch.from_numpy(Embeddings(negative)[sampling.negative_prompt])

    @torch.no_grad()
    def future(self, batch: Batch) -> Tensor:
        """The frames after the given ones, as uint8 (B, V, T, H, W, 3).

        The rest of `batch["video"]` is cut off first, so no model can see what it is scored on.
        """
        if self._negative is not None:
            batch = batch | {"negative_text": self._negative.expand_as(batch["text"])}
        batch = {key: value.to(self.device) for key, value in batch.items()}
        batch["latents"] = self.codec.encode(batch.pop("video")[:, :, : self._given])
        latents = self._model.predict(batch, self._sampling)["latents"]
        if not latents.isfinite().all():
            raise RobomillError("The model predicted values that are not finite.")
        return self.codec.decode(latents)[:, :, self._given :]
