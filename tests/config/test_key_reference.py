import json
import re
import runpy
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from itertools import islice
from types import NoneType
from typing import Literal, get_args, get_origin
from unittest.mock import Mock

import pytest
from support import datasets
from support.project import CHECKOUT

from robomill.config.base import declared_keys, parse, plain, section
from robomill.config.compose import compose_experiment
from robomill.config.encoders import CONFIG
from robomill.config.experiment import Experiment
from robomill.config.model import TYPES
from robomill.config.values import FAMILIES
from robomill.pipeline.graph import plan_experiment
from robomill.utils.errors import RobomillError

SCRIPT = runpy.run_path(str(CHECKOUT / "docs/keys.py"))
ON_PIXELS = "(pi05, visuomotor: `pixels`)"
PAGE = (CHECKOUT / "docs/keys.md").read_text()


@section
class Unexplained:
    knob: int = 1


def test_the_page_is_what_the_script_writes():
    assert SCRIPT["page"]() == PAGE, "Run python docs/keys.py"


def test_the_page_has_every_key():
    of_models = [key for family in FAMILIES for key in declared_keys(family, prefix="model.")]
    names = {key.name for key in leaves([*declared_keys(Experiment), *of_models])}
    assert {"train.schedule.warmup", "model.expert.flow.shift", "dataset.others.NAME.fps"} < names
    assert {name for name in names if f"| `{name}`" not in PAGE} == set()
    files = "".join(path.read_text() for path in CHECKOUT.glob("config/model/*.yaml"))
    assert set(re.findall(r" type: (\w+)", files)) == set(TYPES)
    assert set(TYPES.values()) == {f"{own.__module__}.{own.__name__}" for own in FAMILIES}


def test_a_key_without_a_meaning_is_refused():
    with pytest.raises(ValueError, match=r"Unexplained\.knob needs a docstring"):
        SCRIPT["_table"](list(declared_keys(Unexplained)), {})


@pytest.mark.parametrize(
    ("key", "default"),
    [
        ("train.precision", "`bf16`<br>tiny: `fp32`"),
        ("text.length", "by model<br>small: `64`<br>tiny: `24`"),
        ("codec.kind", f"`wan_vae` {ON_PIXELS}<br>small, tiny: `linear` {ON_PIXELS}"),
        ("train.batch_size", "by model"),
    ],
)
def test_defaults_are_those_that_the_presets_leave(key, default):
    (row,) = (line for line in PAGE.splitlines() if line.startswith(f"| `{key}`"))
    assert row.split(" | ")[2] == default


# `files` stands in for all that is pretrained.
SHARED = """dataset.source=data dataset.cameras=[a] size=tiny text.encoder.source=files
    codec.wan_vae={source:files,folders:[],files:[]} train.schedule.kind=cosine"""
# Experiments, by the keys that act in them.
BASES = {
    r"(?!rollouts|dream|actions|state|norm|codec.linear|train.aug|language|export)": """
        model=cosmos_2b codec.kind=wan_vae frames.store=jpeg model.control=canny model.views=2
        dataset.cameras=[a,b] model.tasks.cross_modal=0.5 model.structured_noise={} model.heads=2
        model.weights.source=files captions.describe=all captions.vlm.source=files horizon.frames=2
        validation.metrics.lpips=all validation.lpips_trunk.source=files sampling.guidance=2
        checkpoints.keep_last=2 resources.gpus=2 train.lora.rank=2""",
    r"model|rollouts|dream|actions|state|normalizer|codec.linear|train.augment": """
        model=flashwam actions.mode=relative rollouts.environment=pusht dream.judge=pusht
        dream.world=demo train.augment.random={}
        train.augment.mirror={axis:vertical,action:[[1,0]],state:[[1,0]]}""",
    r"model|sampling.ensemble": """
        model=visuomotor model.head=flow model.history=1 init=random sampling.ensemble.every=2""",
    r"rollouts.(delay|continue_chunks|margins)|sampling.prefix_guidance": """
        model=visuomotor model.head=flow rollouts.environment=pusht rollouts.execute=4
        rollouts.delay=1 rollouts.limits=true""",
    r"model|language|export|dataset|window|evaluate|train.(fp8|frozen)": """
        model=pi05 language.tokenizer={source:files,files:[]} language.fast.published.source=files
        export.hub=maker/model actions.mode=relative dataset.layout.rotation=axis_angle
        dataset.others.lab={source:data,layout:{rotation:axis_angle}} dataset.mixed_rates=true
        train.precision=fp8""",
}
# No other value of these is valid in those experiments, unless further keys or the data change too.
# They are taken to be hashed.
UNTRIED = re.compile(
    r".*\.(revision|overrides|where|control_cameras|NAME.normalizer|mirror.(action|state))$"
    r"|dataset.*\.(source|format|fps)$|size|train.epochs|filter.(balance|require)"
    r"|export.(diffusers|lerobot)"
    r"|init.(weights|normalizer)|dream.(cameras|judge)|rollouts.options|language.recipe"
    r"|sampling.(generates|given_views)|model.(type|views|tiling|rays|expert.init|losses.text)$"
    r"|dataset.*\.(videos|video_order|caption_\w+|mixed_rates)$|dataset.*_rotations|init.same_files"
    r"|.*\.custom$|evaluate.metrics"
    r"|evaluate.(model|like|strict)$"  # they are for `robomill eval`: see test_scoring.py
    r"|from_data\."  # they choose other keys' values: see test_from_data.py
    r"|model.(tasks.pose_est|backbone|control|given_as)"
)
# For keys that take none of the values that their type suggests.
OTHER_VALUES = {
    r"source$": ["other"],
    r"folders$": [["more"]],
    r"files$": [["model.safetensors"], ["*.json", "more/*.safetensors"]],
    r"cameras$": [["b"], ["b", "a"]],
    r"camera$": ["b"],
    r"hub$": ["maker/other"],
    r"shard_size$": [2],
    r"time$": ["5h"],
    r"mirror$": ["s3://bucket"],
    r"env$": [{"A": "b"}],
    r"template$": ["Do: {task}"],
    r"filter.drop$": [["jump"]],
    r"dataset.*(action|state)$": [["action"]],
    r"packages$": [["numpy"]],
    r"_names$": [["u", "v", "w"], ["u", "v"]],
}
ANY_VALUES = [2, 4, 8, 20, 0.05, "x", [0], [1], ["x"], [0.1, 0.2], [2, 2, 2], {"x": 2}]


def leaves(keys):
    return [key for key in keys if not any(declared_keys(key.kind))]


def choices(kind):
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for argument in get_args(kind) for choice in choices(argument)]


def other_values(key, value):
    if isinstance(value, bool):
        return [not value]
    named = [v for name, own in OTHER_VALUES.items() if re.search(name, key.name) for v in own]
    near = [value * 2, value / 2, value + 4] if isinstance(value, int | float) else []
    listed = [v for choice in choices(key.kind) for v in (choice, [choice], {choice: "video"})]
    null = [None] * (NoneType in get_args(key.kind))
    return [other for other in [*named, *near, *listed, *ANY_VALUES, *null] if other != value]


def ids(composed, data):
    plan = plan_experiment(replace(composed, experiment=parse(Experiment, data)))
    return {artifact for artifact, spec in plan.specs.items() if spec.step != "preflight"}


def ids_with_others(composed, data, key):
    """The ids with each other value that the key takes."""
    *path, last = key.name.split(".")
    inner = data = deepcopy(data)
    for name in path:
        inner = inner and (next(iter(inner.values())) if name == "NAME" else inner[name])
    for value in other_values(key, inner[last]) if inner else []:
        inner[last] = value
        with suppress(RobomillError):
            yield ids(composed, data)


@pytest.mark.slow
def test_exactly_the_marked_keys_change_no_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "robomill.pipeline.pretrained._pin_hub", None
    )  # nothing may need the network
    monkeypatch.setattr("robomill.inference.hub_upload.Destination", Mock())
    world = compose_experiment(SHARED.split())  # once, since Hydra is slow
    monkeypatch.setattr("robomill.pipeline.upstream_runs.compose_experiment", lambda words: world)
    datasets.write_v2(tmp_path / "data")
    for camera in "ab":
        datasets.add_camera(tmp_path / "data", camera)
    for name in ("files", "files/more", "other"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_text(name)
        (tmp_path / name / "config.json").write_text(json.dumps(CONFIG | {"vision_config": {}}))

    marked = set(re.findall(r"^\| `(\S+)` †", PAGE, re.MULTILINE))
    names, tried, hashed = set(), set(), set()
    for acting, words in BASES.items():
        composed = compose_experiment(SHARED.split() + words.split())
        data = plain(composed.experiment)
        before = ids(composed, data)
        for key in leaves(declared_keys(Experiment, data)):
            names.add(key.name)
            is_open = key.name not in hashed and not UNTRIED.match(key.name)
            if key.name in marked or (is_open and re.match(acting, key.name)):
                # The first value may be what null stands for.
                for after in islice(
                    ids_with_others(composed, data, key), 1 if key.name in marked else 3
                ):
                    tried.add(key.name)
                    if after != before:
                        hashed.add(key.name)
                        break
    assert marked <= tried
    assert {name for name in names - hashed if not UNTRIED.match(name)} == marked
