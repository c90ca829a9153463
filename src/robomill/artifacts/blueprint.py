"""Reads what a checkpoint, an init or an export says of its model. It needs no torch."""

from pathlib import Path

from robomill.artifacts.damage import damaged
from robomill.config.base import parse
from robomill.config.model import BLUEPRINT, Blueprint
from robomill.errors import ConfigError
from robomill.files import read_json


def read_blueprint(folder: Path) -> Blueprint:
    try:
        return parse(Blueprint, read_json(folder / BLUEPRINT))
    except (OSError, ValueError, ConfigError) as error:
        raise damaged(folder / BLUEPRINT, error) from None
