"""Spells answers that a dataset stores as JSON as the text that a model writes."""

import json
from collections.abc import Sequence
from typing import Any

from robomill.errors import EpisodeError

LAST_LOCATION = 1023
GRID = 1000


def with_locations(answer: str) -> str:
    """A point or boxes as `LABEL <locYYYY><locXXXX>`. Any other answer stays as it is."""
    data = _object(answer)
    if "point" in data and "point_format" in data:
        places = [_place(answer, data, "point", "xy")]
    elif data.get("detections") and isinstance(data["detections"], list):
        places = [_place(answer, found, "bbox", "xyxy") for found in data["detections"]]
    else:
        return answer
    # Datasets hold either fractions or thousandths of the picture, and do not say which.
    extent = 1 if all(value <= 1 for _, values in places for value in values) else GRID
    return " ; ".join(f"{label} {_tokens(values, extent)}".lstrip() for label, values in places)


def tool_names(calls: Sequence[str]) -> list[object]:
    return [_function(call).get("name") for call in calls]


def spoken(calls: Sequence[str]) -> str:
    texts = []
    for call in calls:
        function = _function(call)
        text = _object(function.get("arguments")).get("text")
        if function.get("name") != "say" or not text:
            raise EpisodeError(
                "annotation",
                f"The tool call {call} cannot become text: only `say` with a `text` can. "
                "Mend it, or list the episode in filter.exclude.",
            )
        texts.append(say(text))
    return "".join(texts)


def say(text: str) -> str:
    return f"<say>{text}</say>"


def _place(answer: str, data: Any, key: str, layout: str) -> tuple[str, list[float]]:
    """Its label, and its coordinates with y before x."""
    data = _object(data)
    values = data.get(key)
    if (
        data.get(f"{key}_format", layout) != layout
        or not isinstance(values, list)
        or len(values) != len(layout)
        or not all(isinstance(value, int | float) and 0 <= value <= GRID for value in values)
    ):
        raise EpisodeError(
            "annotation",
            f"The answer {answer} needs a {key} in the format {layout}, from 0 to 1 or from 0 to "
            f"{GRID}. Mend it, or list the episode in filter.exclude.",
        )
    pairs = zip(values[1::2], values[::2], strict=True)
    return str(data.get("label") or "").strip(), [value for pair in pairs for value in pair]


def _tokens(values: Sequence[float], extent: int) -> str:
    return "".join(f"<loc{round(LAST_LOCATION * value / extent):04d}>" for value in values)


def _function(call: str) -> dict[str, Any]:
    return _object(_object(call).get("function"))


def _object(value: Any) -> dict[str, Any]:
    """`value` as a JSON object, which it may hold as text. Empty if it is none."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError:
            return {}
    return value if isinstance(value, dict) else {}
