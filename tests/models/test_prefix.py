"""Real-time chunking: every flow policy inpaints a prefix, and some learn to read it."""

import pytest
import torch
from support.families import FAMILIES, Family, random_batch, visuomotor_blueprint, wam_blueprint
from support.parity import random_model

from robomill.config.diffusion import FlowConfig, SamplingConfig
from robomill.models.diffusion.flow import sample_stream
from robomill.models.diffusion.prefix import Prefix
from robomill.utils.errors import ConfigError

FLOW_POLICIES = {name: own for name, own in FAMILIES.items() if own.blueprint.model.type != "video"}
TRAINED = {
    "WAM": wam_blueprint(max_delay=2),
    "flow": visuomotor_blueprint(views=0, chunk=6, head="flow", max_delay=2),
    "regression": visuomotor_blueprint(views=0, chunk=6, max_delay=2),
}


@torch.no_grad()
def predicted(model, batch, delay, prefix=None, steps=3, guidance=0):
    prefix = batch["actions"] if prefix is None else prefix
    held = (torch.arange(prefix.shape[1]) < delay).expand(prefix.shape[:2])
    given = {"prefix": prefix, "held": held}
    return model.predict(batch | given, SamplingConfig(steps=steps, prefix_guidance=guidance))[
        "actions"
    ]


def with_change(actions, rows):
    changed = actions.clone()
    changed[:, rows] += 1
    return changed


@pytest.mark.parametrize("name", FLOW_POLICIES)
def test_a_flow_policy_begins_with_the_prefix_and_fits_the_rest_to_it(name):
    model, batch = random_model(FAMILIES[name]), FAMILIES[name].batch
    model.finalize()
    actions, found = batch["actions"], predicted(model, batch, 2)
    assert model.continues_prefix
    torch.testing.assert_close(found[:, :2], actions[:, :2])
    other = predicted(model, batch, 2, with_change(actions, 1))
    assert ((found - other)[:, 2:].abs().amax((1, 2)) > 1e-6).all()
    assert torch.equal(found, predicted(model, batch, 2, with_change(actions, slice(2, None))))
    with torch.no_grad():
        plain = model.predict(batch, SamplingConfig(steps=3))["actions"]
    torch.testing.assert_close(predicted(model, batch, 0), plain)


def test_guidance_draws_a_transformers_chunk_to_the_prefix_and_leaves_no_gradients():
    family = FAMILIES["pi0.5, plain"]
    model, batch = random_model(family), family.batch
    model.finalize()
    plain, guided = (predicted(model, batch, delay, steps=5, guidance=1) for delay in (0, 2))
    torch.testing.assert_close(plain, predicted(model, batch, 0, steps=5))
    before, after = ((own - batch["actions"])[:, :2].square().mean() for own in (plain, guided))
    assert after < before / 2
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("guidance", [0, 5])
def test_a_policy_with_two_ways_keeps_to_the_one_that_is_under_way(guidance):
    def left_or_right(noisy, level):
        """The exact denoiser of chunks that are all -1 or all 1."""
        return ((1 - level) / level**2 * noisy.sum(2, keepdim=True)).tanh().expand_as(noisy)

    def share_of_right(prefix):
        noise = torch.randn(500, 1, 8, 1, generator=torch.Generator().manual_seed(0))
        sampling = SamplingConfig(steps=10, prefix_guidance=guidance)
        flow = FlowConfig(predict="clean", shift=1)
        return (
            sample_stream(left_or_right, noise, flow, sampling, prefix)[:, 0, -1] > 0
        ).sum() / 500

    assert share_of_right(None) == pytest.approx(0.5, abs=0.05)
    right = Prefix(torch.ones(500, 8, 1), (torch.arange(8) < 4).expand(500, -1))
    assert share_of_right(right) > (0.95 if guidance else 0.7)


def test_without_training_a_world_action_model_reads_a_prefix_of_up_to_a_quarter_chunk():
    blueprint = wam_blueprint()
    model, batch = random_model(Family(blueprint, {}, [])), random_batch(blueprint)
    actions = batch["actions"]
    quarter = actions.shape[1] // 4
    usual, within, beyond = (
        predicted(model, batch, quarter + 1, prefix, steps=1)[:, quarter + 1 :]
        for prefix in (actions, with_change(actions, quarter - 1), with_change(actions, quarter))
    )
    assert ((usual - within).abs().amax((1, 2)) > 1e-6).all()
    assert torch.equal(usual, beyond)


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
