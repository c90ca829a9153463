"""Real-time chunking: every flow policy inpaints a prefix, and some learn to read it."""

import pytest
import torch
from support.families import FAMILIES, Family, random_batch, visuomotor_blueprint, wam_blueprint
from support.parity import random_model

from robomill.config.diffusion import SamplingConfig
from robomill.models.diffusion.prefix import Prefix
from robomill.utils.errors import ConfigError

FLOW_POLICIES = {name: own for name, own in FAMILIES.items() if own.blueprint.model.type != "video"}
TRAINED = {
    "WAM": wam_blueprint(max_delay=2),
    "flow": visuomotor_blueprint(views=0, chunk=6, head="flow", max_delay=2),
    "regression": visuomotor_blueprint(views=0, chunk=6, max_delay=2),
}


@torch.no_grad()
def predicted(model, batch, delay, prefix=None, steps=3):
    prefix = batch["actions"] if prefix is None else prefix
    held = (torch.arange(prefix.shape[1]) < delay).expand(prefix.shape[:2])
    given = {"prefix": prefix, "held": held}
    return model.predict(batch | given, SamplingConfig(steps=steps))["actions"]


def with_change(actions, rows):
    changed = actions.clone()
    changed[:, rows] += 1
    return changed


@pytest.mark.parametrize("name", FLOW_POLICIES)
def test_a_flow_policy_begins_with_the_prefix_and_fits_the_rest_to_it(name):
    model, batch = random_model(FAMILIES[name]), FAMILIES[name].batch
    actions, found = batch["actions"], predicted(model, batch, 2)
    assert model.continues_prefix
    torch.testing.assert_close(found[:, :2], actions[:, :2])
    other = predicted(model, batch, 2, with_change(actions, 1))
    assert ((found - other)[:, 2:].abs().amax((1, 2)) > 1e-6).all()
    assert torch.equal(found, predicted(model, batch, 2, with_change(actions, slice(2, None))))
    with torch.no_grad():
        plain = model.predict(batch, SamplingConfig(steps=3))["actions"]
    torch.testing.assert_close(predicted(model, batch, 0), plain)


@pytest.mark.parametrize("name", TRAINED)
def test_a_trained_policy_reads_the_prefix_in_one_pass_but_no_more_than_it_learned(name):
    model, batch = random_model(Family(TRAINED[name], {}, [])), random_batch(TRAINED[name])
    actions = batch["actions"]
    usual, within, beyond = (
        predicted(model, batch, 3, prefix, steps=1)[:, 3:]
        for prefix in (actions, with_change(actions, 1), with_change(actions, 2))
    )
    assert ((usual - within).abs().amax((1, 2)) > 1e-6).all()
    assert torch.equal(usual, beyond)


@pytest.mark.parametrize("name", TRAINED)
def test_the_steps_of_a_training_samples_prefix_are_not_scored(name):
    model, batch = random_model(Family(TRAINED[name], {}, [])), random_batch(TRAINED[name])
    del batch["length"]
    outputs = []
    head = model.expert if name == "WAM" else model.head
    head.register_forward_hook(lambda module, inputs, output: outputs.append(output))
    (gradient,) = torch.autograd.grad(model.loss(batch)["loss"], outputs)
    is_scored = gradient.view(len(gradient), -1, *gradient.shape[-2:]).ne(0).any((1, 3))
    held = Prefix.drawn(batch, 2).held
    assert held.any() and torch.equal(is_scored, ~held)


def test_half_the_training_samples_have_a_prefix_of_any_length_up_to_the_longest():
    batch = {"seed": torch.arange(6000), "actions": torch.zeros(6000, 8, 1)}
    counts = Prefix.drawn(batch, 3).held.sum(1).bincount()
    assert (counts / 6000).tolist() == pytest.approx([1 / 2, 1 / 6, 1 / 6, 1 / 6], abs=0.02)
    assert Prefix.drawn(batch, 0) is None


@pytest.mark.parametrize("build", [wam_blueprint, visuomotor_blueprint])
def test_a_delay_that_no_chunk_could_cover_is_refused(build):
    blueprint = build(max_delay=9)
    with pytest.raises(ConfigError, match=r"model.max_delay=9: a chunk must last for two"):
        blueprint.model.check(blueprint.samples)
