"""pi0.5 in LeRobot's layout. tests/peers/lerobot_pi05.py has LeRobot itself load and run it."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.families import vla_blueprint
from support.speaking import BRIEF, LOOP, Speaking
from transformers import AutoTokenizer

from robomill.checkpoint.blueprint import read_blueprint
from robomill.config.compose import compose_experiment
from robomill.data.language.tokens import TextSpan, Vocabulary
from robomill.data.transforms.sample import SampleTransform
from robomill.inference import lerobot_layout
from robomill.inference.lerobot_export import as_lerobot
from robomill.inference.lerobot_layout import DataFacts, data_faults, require_lerobot_layout
from robomill.models.base import build_model
from robomill.utils.errors import ConfigError

PLAIN = ["language.recipe=null", "language.fast=null", "model.insulate=false"]
PLAIN += ["model.losses.flow=1", "export.lerobot=true"]


def settings_in(refusal):
    return [line.strip() for line in str(refusal.value).splitlines()[1:]]


def test_the_tensors_come_back_through_the_reader_of_lerobots_layout(tmp_path):
    padded = build_model(vla_blueprint(speaks=False)).state_dict()
    save_file(as_lerobot(padded, channels=2), tmp_path / "model.safetensors")
    expert = {"width": 14, "ffn_width": 19, "channels": None}
    unpadded = build_model(vla_blueprint(speaks=False, expert=expert))
    found = unpadded.published_weights(tmp_path).tensors
    assert found.keys() == padded.keys()
    for name, tensor in found.items():
        assert torch.equal(tensor, padded[name][tuple(map(slice, tensor.shape))])


def test_what_lerobot_cannot_express_is_refused_at_planning(tmp_path):
    project = Speaking.start(tmp_path, episodes=2)
    keys = ["actions.anchors=[1,0]", "sampling.solver=two_step", "dataset.flip=both"]
    keys += ["dataset.state_rotations=[{kind:angle,channels:[0]}]", "state.channels=[0]"]
    with pytest.raises(ConfigError) as refusal:
        project.plan("export.lerobot=true", *keys)
    assert "model.width=2048, not 48" in settings_in(refusal)
    assert [line for line in settings_in(refusal) if not line.startswith("model.")] == [
        "state.channels=null",
        "language.recipe=null",
        "actions.anchors, each to its own index or null",
        "sampling.solver=euler",
        "dataset.flip=none, not both",
        "dataset.state_rotations=[]",
    ]


def test_the_published_size_is_accepted_and_no_other_kind_of_model():
    samples, facts = vla_blueprint(speaks=False).samples, DataFacts(None, [], {})
    config = compose_experiment(["experiment=robocasa_pi05"]).experiment
    assert not list(lerobot_layout.size_faults(config))
    with pytest.raises(ConfigError, match=r"is for pi0\.5, not a video model"):
        require_lerobot_layout(compose_experiment(["experiment=demo"]).experiment, samples, facts)


@pytest.mark.slow
def test_the_step_writes_the_normalizer_and_tokenizer_of_training(tmp_path, monkeypatch):
    monkeypatch.setattr(lerobot_layout, "PUBLISHED_SIZES", {})
    project = Speaking.start(tmp_path, episodes=4)
    keys = [*BRIEF, *LOOP, "rollouts.episodes=1", "rollouts.max_steps=2", "rollouts.videos=0"]
    keys += ["actions.anchors=[0,null]", "normalizer.mode=z_score"]
    export = project.build("export", *keys, *PLAIN).out
    export = shutil.copytree(export, tmp_path / "moved")
    folder, blueprint = export / "lerobot", read_blueprint(export)

    assert json.loads((export / "config.json").read_text())["type"] == "robomill"
    config = json.loads((folder / "config.json").read_text())
    assert (config["chunk_size"], config["n_action_steps"]) == (8, 4)
    assert config["use_relative_actions"] and len(config["relative_exclude_joints"]) == 1

    stats, transform = load_file(folder / "normalizer.safetensors"), SampleTransform(blueprint)
    for key, normalized in [
        ("observation.state", transform.state),
        ("action", transform.actions.normalizer.normalise),
    ]:
        ends = torch.stack([stats[f"{key}.q01"], stats[f"{key}.q99"]]).numpy()
        np.testing.assert_allclose(normalized(ends), [[-1, -1], [1, 1]], atol=1e-5)

    text = "Task: tidy <eos> up, State: 12 -1;\nAction: "
    ours = Vocabulary(blueprint.samples.language, export / "tokenizer").encode([TextSpan(text)])
    theirs = AutoTokenizer.from_pretrained(folder / "tokenizer")(text)["input_ids"]
    assert theirs == [token for token, _ in ours]

    narrow = DataFacts(None, [], {"state": 1, "action": 2})
    assert "actions.mode=absolute" in next(data_faults(blueprint.samples, narrow))
    absolute = replace(blueprint.samples, actions=replace(blueprint.samples.actions, state=None))
    assert not list(data_faults(absolute, narrow))
