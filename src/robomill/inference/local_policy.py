"""Gives a model in this process the interface of a connection to a server."""

import threading
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

from robomill.config.limits import DEFAULT_LIMITS, LimitsConfig
from robomill.inference.export import ExportedModel, LoadedModel
from robomill.inference.predictor import EpisodeMemory, Predictor
from robomill.inference.served_policy import ServedPolicy

# A call that an earlier episode gave up on may still be running, and a model takes one at a time.
_TURN = threading.Lock()
_WARM: WeakSet[Predictor] = WeakSet()


class LocalPolicy:
    """Has the `metadata` and `infer` of a `PolicyClient`, and answers as a server would."""

    def __init__(self, model: LoadedModel, limits: LimitsConfig | None = DEFAULT_LIMITS) -> None:
        self._predictor = predictor = model._predictor
        fps = predictor.fps if isinstance(predictor, ExportedModel) else None
        self._served = ServedPolicy(predictor, fps=fps, limits=limits)
        self._memory = EpisodeMemory()
        self.metadata = self._served.metadata

    def warm_up(self) -> None:
        """Makes the slow first calls, unless that was done for this model."""
        with _TURN:
            if self._predictor not in _WARM:
                self._served.warm_up()
                _WARM.add(self._predictor)

    def infer(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the reply to a request, whose keys are not nested."""
        with _TURN:
            return self._served.answer(request, self._memory)
