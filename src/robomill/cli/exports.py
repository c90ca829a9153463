"""Opens the export that a command names."""

from typing import TYPE_CHECKING, NamedTuple

from robomill.cli.catalog import open_results
from robomill.config.class_lookup import find_module
from robomill.config.data import MAIN
from robomill.config.experiment import DEFAULT_RESULTS

if TYPE_CHECKING:
    from robomill.inference.predictor import Predictor


class ChosenExport(NamedTuple):
    """Holds the command-line arguments for `robomill.load`."""

    export: str
    revision: str | None
    device: str | None
    dataset: str | None
    text_encoder: str | None
    module: str | None = None
    """The module to import, which defines a user's model."""
    strict: bool = True
    where: str = ""
    """The `results=DIR` argument, which says where runs are looked for."""

    def open(self) -> tuple["Predictor", float | None]:
        """Loads the export, and returns the model and its dataset's frame rate."""
        from robomill.inference.export import open_export  # late, so that other errors show first

        if self.module:
            find_module(f"--import {self.module}", self.module)
        model = open_export(
            self.export,
            revision=self.revision,
            device=self.device,
            dataset=self.dataset or MAIN,
            text_encoder=self.text_encoder,
            strict=self.strict,
            results=open_results(self.where).root if self.where else DEFAULT_RESULTS,
        )
        return model, model.fps
