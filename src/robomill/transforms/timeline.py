"""Finds the annotations that a recipe's resolvers mean at a row."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Sequence
from operator import attrgetter

from robomill.config.recipe import Resolver
from robomill.sources.annotations import Annotation
from robomill.transforms.answers import tool_names

_START = attrgetter("start")


class Timeline:
    """An episode's annotations, without those about a camera that the model does not see."""

    def __init__(self, annotations: Sequence[Annotation], cameras: Collection[str]) -> None:
        self._lasting: dict[str | None, list[Annotation]] = defaultdict(list)
        self._events: dict[int, list[Annotation]] = defaultdict(list)
        for annotation in annotations:
            if annotation.camera is not None and annotation.camera not in cameras:
                continue
            if annotation.persistent:
                self._lasting[annotation.style].append(annotation)
            else:
                self._events[annotation.start].append(annotation)

    def rephrasings(self) -> list[str]:
        texts = (text_of(found) for found in self._lasting["task_aug"] if found.role == "user")
        return [text for text in texts if text]

    def changes(self) -> set[int]:
        """Between these rows, no resolver's result changes."""
        lasting = (found for style in self._lasting.values() for found in style)
        return {
            *(row for found in lasting for row in (found.start, *found.near)),
            *(row + after for row in self._events for after in (0, 1)),
        }

    def find(self, resolver: Resolver, row: int) -> list[Annotation]:
        """Only `emitted_at` can find several."""
        lasting = self._lasting[resolver.style] if resolver.style else []
        if resolver.kind == "emitted_at":
            near = [found for found in lasting if found.near[0] <= row < found.near[1]]
            return _said(_matching(resolver, [*near, *self._events.get(row, ())]))
        lasting = _matching(resolver, lasting)
        begun = bisect_right(lasting, row, key=_START)
        active = _said(lasting[max(begun - 1, 0) : begun])
        if resolver.kind == "active_at":
            return active
        steps = resolver.offset if resolver.kind == "nth_next" else -resolver.offset
        if steps > 0:
            return _said(lasting[begun:])[steps - 1 : steps]
        ended = _said(lasting[: begun - len(active)])
        return ended[steps:][:1] if -steps <= len(ended) else []


def text_of(annotation: Annotation) -> str:
    """Empty if it is blank."""
    content = annotation.content
    return content if content and not content.isspace() else ""


def _said(annotations: list[Annotation]) -> list[Annotation]:
    """The others only end the one before."""
    return [found for found in annotations if text_of(found) or found.tool_calls]


def _matching(resolver: Resolver, annotations: list[Annotation]) -> list[Annotation]:
    return [
        found
        for found in annotations
        if resolver.style in (None, found.style)
        and resolver.role in (None, found.role)
        and resolver.camera in (None, found.camera)
        and (resolver.tool_name is None or resolver.tool_name in tool_names(found.tool_calls))
    ]
