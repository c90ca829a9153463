from dataclasses import fields, is_dataclass

from support.project import CHECKOUT

from robomill.config.features import Pretrained
from robomill.plan.compose import compose_experiment


def keys_of(section, prefix=""):
    for field in fields(section):
        value = getattr(section, field.name)
        if is_dataclass(value) and not isinstance(value, Pretrained):
            yield from keys_of(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def test_every_config_key_is_documented():
    manual = "".join(path.read_text() for path in CHECKOUT.glob("docs/*.md"))
    recipes = ([], ["experiment=pusht_human", "dataset.source=data"], ["experiment=robocasa_pi05"])
    keys = [key for words in recipes for key in keys_of(compose_experiment(words).experiment)]
    assert {"train.schedule.warmup", "model.expert.flow.shift"} < set(keys)
    assert [key for key in keys if f"`{key}`" not in manual] == []
