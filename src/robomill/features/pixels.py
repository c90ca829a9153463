"""The codec of a model that reads the pictures themselves."""

from torch import Tensor

from robomill.features.codec import Codec


class Pixels(Codec):
    def _encode(self, pixels: Tensor) -> Tensor:
        return pixels.movedim(-1, 1)

    def _decode(self, latents: Tensor) -> Tensor:
        return latents.movedim(1, -1)
