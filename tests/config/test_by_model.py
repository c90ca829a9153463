"""What a recipe sets for one model alone takes effect."""

import pytest
from omegaconf import OmegaConf

from robomill.config.base import plain
from robomill.config.compose import WORKFLOW, compose_experiment

FILES = sorted(WORKFLOW.glob("config/presets/by_model/*.yaml"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_no_key_of_a_models_file_is_overruled_by_its_recipe(path):
    recipe, model = path.stem.rsplit("_", 1)
    composed = compose_experiment([f"experiment={recipe}", f"model={model}"]).experiment
    keys = OmegaConf.load(path)
    keys.pop("defaults", None)
    preset = keys.pop("sizes", {}).get(composed.size, {})
    found = OmegaConf.create(plain(composed))
    assert OmegaConf.merge(found, keys, preset) == found
