"""Reads the numbers that a caller or a client gave."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from robomill.utils.errors import RobomillError


def as_numbers(key: str, value: Any) -> NDArray[np.float64]:
    """Converts real numbers to float64. numpy would also convert dates, text and complex ones."""
    try:
        array = np.asarray(value)
        if array.dtype == object:  # as in a pandas row with mixed column types
            array = np.asarray(array.tolist())
    except (ValueError, TypeError):
        raise RobomillError(f"{key} is no array of numbers.") from None
    if array.dtype.kind not in "biuf":
        raise RobomillError(f"{key} is no array of numbers: it has the dtype {array.dtype}.")
    return array.astype(np.float64)
