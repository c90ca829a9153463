"""The attributes that a table's column of text stands for."""

import re

from robomill.sources.episode import Attribute

# A leading zero or many digits mark a label, which would change as a number.
NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})((\.[0-9]+)?([eE][-+]?[0-9]{1,2})?)")
WITH_COMMA = re.compile(r"-?[0-9]+,[0-9]+")
GROUPED = re.compile(r"-?[1-9][0-9]{0,2}([,.'\s][0-9]{3})+([.,][0-9]+)?")
"""Like 1,200 or 1.200, which is a thousand times more in some countries than in others."""


def typed(cell: str) -> Attribute:
    if cell.lower() in ("true", "false"):
        return cell.lower() == "true"
    if number := NUMBER.fullmatch(cell):
        return float(cell) if number[2] else int(cell)
    return cell


def shows_decimal_comma(cell: str) -> bool:
    return bool(WITH_COMMA.fullmatch(cell)) and not GROUPED.fullmatch(cell)


def typed_cells(cells: list[str], *, decimal_comma: bool) -> tuple[list[Attribute], list[str]]:
    """The values, and those cells that stay text though a number may be meant."""
    values: list[Attribute] = []
    for cell in cells:
        if decimal_comma and WITH_COMMA.fullmatch(cell):
            values.append(float(cell.replace(",", ".")))
        else:
            values.append(cell if decimal_comma and GROUPED.fullmatch(cell) else typed(cell))
    texts = [value for value in values if isinstance(value, str)]
    is_mixed = len(texts) < len(values)
    doubted = (
        text
        for text in texts
        if text and not (text.isascii() and text.isdigit())
        if is_mixed or GROUPED.fullmatch(text) or WITH_COMMA.fullmatch(text)
    )
    return values, list(dict.fromkeys(doubted))
