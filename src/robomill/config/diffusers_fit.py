"""Which models diffusers' transformers can express."""

from collections.abc import Iterator

from robomill.config.model import ModelConfig
from robomill.config.video_model import VideoModelConfig
from robomill.errors import ConfigError

CONTROL_TEXT_LENGTH = 512  # diffusers tells the image's tokens from the text's by this count
LEAST_COSMOS_HEAD = 12  # its rotation divides by zero below


def require_expressible(model: ModelConfig, text_length: int) -> None:
    if not isinstance(model, VideoModelConfig):
        raise ConfigError(
            f"export.diffusers=true is for Cosmos and Wan video models, not a {model.type} model."
        )
    if faults := list(_faults(model, text_length)):
        advice = "export.diffusers=true, but diffusers cannot express this model. Unset it, or set:"
        raise ConfigError("\n  ".join([advice, *faults]))


def _faults(model: VideoModelConfig, text_length: int) -> Iterator[str]:
    is_cosmos = model.backbone == "cosmos"
    keys: dict[str, tuple[object, object]] = {
        "model.views": (model.views, 1),
        "model.text": (model.text, True),
        "model.given_as": (model.given_as, "tokens"),
        "model.residual": (model.residual, False),
        "model.learned_positions": (model.learned_positions, False),
    }
    for task, chance in model.tasks.trained.items():
        keys[f"model.tasks.{task}"] = (chance, chance if task == "forecast" else 0)
    if not is_cosmos:
        keys["model.rope_scale"] = (list(model.rope_scale), [1, 1, 1])
    if model.backbone == "wan_control":
        keys["text.length"] = (text_length, CONTROL_TEXT_LENGTH)
    for key, (value, needed) in keys.items():
        if value != needed:
            yield f"{key}={_typed(needed)}, not {_typed(value)}"
    if is_cosmos and model.width < LEAST_COSMOS_HEAD * model.heads:
        yield f"model.width={LEAST_COSMOS_HEAD * model.heads} or more, not {model.width}"


def _typed(value: object) -> str:
    """As on a command line."""
    return str(value).replace(" ", "").lower()
