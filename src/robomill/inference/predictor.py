"""A trained model with its codec: given frames in, video out. Evaluation and exports share it."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from robomill.config.model import Blueprint
from robomill.config.training import SamplingConfig
from robomill.errors import RobomillError
from robomill.features.codecs import load_codec
from robomill.models.model import Batch, require_fit
from robomill.store.prompts import Embeddings
from robomill.training.first_weights import hollow_model


class Predictor:
    def __init__(
        self,
        blueprint: Blueprint,
        sampling: SamplingConfig,
        *,
        weights: Mapping[str, Tensor],
        origin: Path,
        codec: Path,
        negative: Path | None,
        device: torch.device,
    ) -> None:
        """`origin` names the weights. `negative` holds the negative prompt, if one guides."""
        self.device = device
        self.codec = load_codec(blueprint.samples.clip.codec, codec).to(device)
        self._model = hollow_model(blueprint)
        shapes = {name: tensor.shape for name, tensor in weights.items()}
        require_fit(self._model.state_dict(), shapes, origin)
        # Copies, since a mapped file may be overwritten while the model is in use.
        copies = {name: tensor.to(device, copy=True) for name, tensor in weights.items()}
        self._model.load_state_dict(copies, assign=True)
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
