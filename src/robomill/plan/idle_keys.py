"""Notes the overrides that have no effect, for the other keys that they come with."""

import re
from collections.abc import Iterator

from robomill.config.experiment import Experiment
from robomill.config.init import PUBLISHED, StartKind
from robomill.errors import some
from robomill.plan.compose import Composed


def idle_overrides(composed: Composed, start: StartKind) -> Iterator[str]:
    """A recipe's keys are left alone, since it serves several models and sizes."""
    typed = set(composed.typed)
    typed -= {key.rpartition(".")[0] for key in composed.typed}  # sections given in braces
    for cause, pattern, acts in _conditions(composed.experiment, start):
        if not acts and (idle := sorted(key for key in typed if re.match(pattern, key))):
            typed -= set(idle)
            is_hashed = any(re.match(r"train\.|model\.(?!weights)", key) for key in idle)
            cost = " It is in the run's id all the same, so another value trains anew." * is_hashed
            yield f"{cause}, setting {some(idle)} has no effect.{cost}"


def _conditions(config: Experiment, start: StartKind) -> list[tuple[str, str, bool]]:
    """Each has the words for a note, a pattern for the start of keys, and whether those act."""
    needs, train, codec = config.model.needs, config.train, config.codec.kind
    language, init = config.language, config.init.source
    return [
        ("In a model without text", r"captions\.", needs.text),
        ("In a model without text embeddings", r"text\.", needs.embeddings),
        (
            "In a model without actions",
            r"actions\.|model\.actions\.|normalizer\.(mode|limit)",
            needs.actions,
        ),
        ("Without model.control=canny", r"canny\.", needs.control == "canny"),
        (
            "With captions.describe=none",
            r"captions\.(vlm|instruction|frames|camera|max_tokens)",
            config.captions.describe != "none",
        ),
        (
            f"With frames.store={config.frames.store}",
            r"frames\.jpeg_quality",
            config.frames.store in ("auto", "jpeg"),
        ),
        (f"With codec.kind={codec}", r"codec\.linear\.", codec == "linear"),
        (f"With codec.kind={codec}", r"codec\.wan_vae\.", codec == "wan_vae"),
        (
            "With language.fast.published",
            r"language\.fast\.(vocabulary|scale)",
            not (language and language.fast and language.fast.published),
        ),
        (f"With init={init}", r"model\.weights\.", init in (None, PUBLISHED)),
        ("Without first weights", r"model\.surgery\.", start != "random"),
        (
            "With train.schedule.kind=constant",
            r"train\.schedule\.(length|floor)",
            train.schedule.kind != "constant",
        ),
        ("With train.ema=null", r"train\.ema_kind", train.ema is not None),
        (
            "Without validation.metrics.lpips",
            r"validation\.lpips_trunk",
            bool(config.validation.metrics.lpips),
        ),
        ("Without wandb.project", r"wandb\.(entity|mode)", bool(config.wandb.project)),
    ]
