"""The export that a command names."""

from typing import TYPE_CHECKING, NamedTuple

from robomill.config.data import MAIN
from robomill.config.dotted import find_module
from robomill.errors import RobomillError

if TYPE_CHECKING:
    from robomill.inference.predictor import Predictor


class ChosenExport(NamedTuple):
    """The arguments of `robomill.load`."""

    export: str
    revision: str | None
    device: str | None
    dataset: str | None
    text_encoder: str | None
    module: str | None = None
    """Holds the user's own kind of model."""

    def open(self) -> tuple["Predictor", float | None]:
        """The model, and its dataset's rows in a second."""
        import torch  # only now, so that other mistakes show at once

        from robomill.inference.exported import load

        try:
            torch.zeros(1, device=self.device).item()
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).partition("\n")[0]
            raise RobomillError(
                f"--device {self.device}: {cause}. Name cpu, or a GPU as cuda:0."
            ) from None
        if self.module:
            find_module(f"--import {self.module}", self.module)
        model = load(
            self.export,
            revision=self.revision,
            device=self.device,
            dataset=self.dataset or MAIN,
            text_encoder=self.text_encoder,
        )
        return model, model.fps
