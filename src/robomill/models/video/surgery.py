"""Fits a checkpoint to a model with more views, streams or actions: by load, copy or zero."""

import re
from collections.abc import Mapping
from typing import cast

from torch import Tensor

from robomill.config.model import Blueprint
from robomill.errors import RobomillError, some
from robomill.models.model import Origin, Published, require_fit
from robomill.models.video.published import Checkpoint
from robomill.models.video.streams import channels_of, ranges, video_config

OF_A_VIEW = re.compile(r"transformer\.(inputs|times|heads)\.(\d+)\.(.+)")
OF_ACTIONS = ("action_", "transformer.extra_head.", "place_gain")
ADDED = (*OF_ACTIONS, "transformer.view_embeddings.", "place_embedding")
"""What may start as in a model from scratch."""
ZERO_AT_FIRST = ("action_embedding.out.", "transformer.extra_head.linear.")


def operate(
    checkpoint: Checkpoint, blueprint: Blueprint, wanted: Mapping[str, Tensor]
) -> Published:
    """`wanted` are the model's tensors, which need only their shapes."""
    surgeon = _Surgeon(checkpoint, blueprint)
    for name, like in wanted.items():
        surgeon.start(name, like)
    shapes = {name: tensor.shape for name, tensor in (surgeon.left | surgeon.tensors).items()}
    needed = {n: like for n, like in wanted.items() if n in shapes or not n.startswith(ADDED)}
    try:
        require_fit(needed, shapes, checkpoint.folder)
    except RobomillError as error:
        raise RobomillError(f"{error} See model.surgery.unused and model.surgery.fresh.") from None
    return Published(surgeon.tensors, surgeon.origins + surgeon.unused_streams() + surgeon.unused)


class _Surgeon:
    def __init__(self, checkpoint: Checkpoint, blueprint: Blueprint) -> None:
        config = video_config(blueprint)
        self._checkpoint = checkpoint
        self._rules = config.surgery
        self._places = config.patch**2
        self._channels = channels_of(blueprint)
        self.tensors: dict[str, Tensor] = {}
        self.origins: list[Origin] = []
        self.unused = [Origin(name, "unused", why) for name, why in checkpoint.unused.items()]
        self.left: dict[str, Tensor] = {}
        """Of the checkpoint, what has no place so far."""
        for name, tensor in checkpoint.tensors.items():
            if self._is_fresh(name):
                self.unused.append(Origin(name, "unused", "listed in model.surgery.fresh"))
            else:
                self.left[name] = tensor
        for stream, other in self._rules.copy.items():
            if stream not in self._channels.inputs or other not in checkpoint.channels.inputs:
                raise RobomillError(
                    f"model.surgery.copy.{stream}={other}: the model has the streams "
                    f"{some(self._channels.inputs)}, and the checkpoint "
                    f"{some(checkpoint.channels.inputs)}."
                )

    def start(self, name: str, like: Tensor) -> None:
        view = OF_A_VIEW.fullmatch(name)
        if name in self.left:
            self._load(name, self.left.pop(name), f"{view[1]} {view[3]}" if view else "")
        elif view and view[2] != "0":
            self._start_view(name, like, view[1], int(view[2]), view[3])
        else:
            self.origins.append(
                Origin(name, "zero" if name.startswith(ZERO_AT_FIRST) else "new", "")
            )

    def unused_streams(self) -> list[Origin]:
        """Leaving a stream out is feeding it zeros, which for some is what they always get."""
        theirs, ours = self._checkpoint.channels.inputs, self._channels.inputs
        lost = [name for name in theirs if name not in ours]
        for name in lost:
            if name != "padding" and name not in self._rules.unused:
                raise RobomillError(
                    f"{self._checkpoint.folder} takes the stream {name}, and the model does not. "
                    "If that is meant, list it in model.surgery.unused."
                )
        return [Origin(f"the stream {name}", "unused", "as if it were zero") for name in lost]

    def _is_fresh(self, name: str) -> bool:
        view, fresh = OF_A_VIEW.fullmatch(name), self._rules.fresh
        is_later_view = bool(view and view[2] != "0") or ".view_embeddings." in name
        return ("views" in fresh and is_later_view) or (
            "actions" in fresh and name.startswith(OF_ACTIONS)
        )

    def _load(self, name: str, tensor: Tensor, kind: str) -> None:
        theirs, ours = self._checkpoint.channels, self._channels
        if kind == "inputs weight":
            self.tensors[name] = self._by_stream(name, tensor.T, theirs.inputs, ours.inputs).T
        elif kind.startswith("heads linear."):
            self.tensors[name] = self._by_stream(name, tensor, theirs.outputs, ours.outputs)
        else:
            self.tensors[name] = tensor
            self.origins.append(Origin(name, "load", self._checkpoint.names[name]))

    def _by_stream(
        self, name: str, tensor: Tensor, theirs: dict[str, int], ours: dict[str, int]
    ) -> Tensor:
        """The first axis runs over the places of a patch, and within each over the channels."""
        old, had = tensor.unflatten(0, (self._places, -1)), ranges(theirs)
        new = old.new_zeros(self._places, sum(ours.values()), *old.shape[2:])
        copies = cast(dict[str, str], self._rules.copy)
        for stream, span in ranges(ours).items():
            loads = stream in had and stream not in self._rules.fresh
            source = stream if loads else copies.get(stream)
            part = f"{name}[{stream} {span.start}:{span.stop}]"
            if source not in had:
                self.origins.append(Origin(part, "zero", ""))
                continue
            if theirs[source] != ours[stream]:
                raise RobomillError(
                    f"The stream {stream} has {ours[stream]} channels, and cannot start from the "
                    f"checkpoint's {source}, which has {theirs[source]}."
                )
            new[:, span] = old[:, had[source]]
            taken = (
                f"{self._checkpoint.names[name]}[{source} {had[source].start}:{had[source].stop}]"
            )
            self.origins.append(Origin(part, "load" if loads else "copy", taken))
        return new.flatten(0, 1)

    def _start_view(self, name: str, like: Tensor, part: str, view: int, rest: str) -> None:
        other = f"transformer.{part}.{view - 1 if self._rules.views == 'previous' else 0}.{rest}"
        if other not in self.tensors:  # which is reported as missing
            return
        # Zeros in two layers in a row would never get a gradient, so only projections get them.
        if self._rules.views == "zero" and (part == "inputs" or rest.startswith("linear.")):
            self.tensors[name] = self.tensors[other].new_zeros(like.shape)
            self.origins.append(Origin(name, "zero", ""))
        else:
            self.tensors[name] = self.tensors[other]
            self.origins.append(Origin(name, "copy", other))
