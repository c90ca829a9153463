"""robomill's own kinds of model, for what must know their keys before one is chosen."""

from robomill.config.experiment import Experiment
from robomill.config.keys import declared_keys, describe_unknown
from robomill.config.video_model import VideoModelConfig
from robomill.config.vla_model import VlaConfig
from robomill.config.wam_model import WamConfig
from robomill.errors import ConfigError

FAMILIES = (VideoModelConfig, WamConfig, VlaConfig)


def unknown_override(key: str) -> ConfigError:
    of_models = (own for family in FAMILIES for own in declared_keys(family, prefix="model."))
    known = [own.name for own in (*declared_keys(Experiment), *of_models)]
    return ConfigError(describe_unknown(key, ["experiment", *known]))
