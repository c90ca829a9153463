"""A model with its codec: pictures in, pictures out."""

from pathlib import Path

import torch
from torch import Tensor

from robomill.config.sampling import SamplingConfig
from robomill.errors import RobomillError
from robomill.features.codec import PICTURES, Codec
from robomill.models.model import Batch, Model, Role
from robomill.store.prompts import Embeddings


class Generator:
    def __init__(
        self,
        model: Model,
        codec: Codec,
        sampling: SamplingConfig,
        *,
        negative: Path | None,
        device: torch.device,
        bf16: bool,
    ) -> None:
        """`negative` holds the negative prompt. Without it, guidance is against zeros."""
        self.codec = codec
        self.device = device
        self.sampling = sampling
        self.blueprint = model.blueprint
        question = model.question(sampling)
        self.from_target = question.from_target
        self.roles = in_raw_frames(question.roles, model.blueprint.samples.clip.codec.time_stride)
        self.generates = [key for key, role in self.roles.items() if role.generated.any()]
        self.frames = self.roles["video"].given.shape[1]
        """Of a window's frames, those that the model reads or generates."""
        self._model = model
        self._bf16 = bf16
        self._negative = torch.zeros(())
        if negative:
            self._negative = torch.from_numpy(Embeddings(negative)[sampling.negative_prompt])

    def sees(self, key: str) -> Tensor:
        """Which of a stream's views and frames reach the model."""
        given = self.roles[key].given
        return torch.ones_like(given) if key == "video" and "noise" in self.from_target else given

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Batch:
        """The streams that are generated. Given pictures come back as they were.

        What is not given is blanked first, so that no model can see what it is scored on.
        """
        if self.sampling.guidance != 1:
            batch = batch | {"negative_text": self._negative.expand_as(batch["text"])}
        batch = batch | {"video": batch["video"][:, :, : self.frames]}
        batch.pop("length", None)  # a robot does not know when its episode will end
        batch = {key: value.to(self.device) for key, value in batch.items()}
        seen = batch | {key: self._only(self.sees(key), key, batch[key]) for key in self.roles}
        inputs = self.codec.encode_batch(seen)
        # Autocast's cache would hold a second copy of all weights.
        with torch.autocast(self.device.type, torch.bfloat16, self._bf16, cache_enabled=False):
            outputs = self._model.predict(inputs, self.sampling)
        found = {}
        for key in self.generates:
            values = outputs[PICTURES.get(key, key)]
            if not values.isfinite().all():
                raise RobomillError("The model predicted values that are not finite.")
            if key in PICTURES:
                role = self.roles[key]
                values = self._only(role.generated, key, self.codec.decode(values))
                values += self._only(role.given, key, batch[key])
            found[key] = values
        return found

    def _only(self, mask: Tensor, key: str, values: Tensor) -> Tensor:
        mask = mask.to(self.device)
        if key in PICTURES:
            mask = mask[:, :, None, None, None]
        elif key == "rays":
            mask = mask[:, None, :, None, None]
        return torch.where(mask, values, 0)


def in_raw_frames(roles: dict[str, Role], stride: int) -> dict[str, Role]:
    """The roles of latents become those of their pictures, with a mask for each raw frame."""
    keys = {latents: pictures for pictures, latents in PICTURES.items()}
    return {
        keys.get(key, key): (
            Role(*(mask.repeat_interleave(stride, -1)[..., stride - 1 :] for mask in role))
            if key in keys
            else role
        )
        for key, role in roles.items()
    }
