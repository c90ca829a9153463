"""A new chunk continues the actions under way, in any units and any form of rotation."""

from contextlib import closing
from dataclasses import replace
from threading import Semaphore
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.families import Family, visuomotor_blueprint
from support.parity import random_model

from robomill.config.action_layout import ActionLayout, FittedRotation
from robomill.config.diffusion import EnsembleConfig, SamplingConfig
from robomill.config.evaluation import LoopConfig
from robomill.config.limits import LimitsConfig
from robomill.config.model import ChannelStats
from robomill.config.samples import ActionInput
from robomill.envs.base import View
from robomill.envs.episode import Observed
from robomill.envs.vector import EnvSpec
from robomill.evaluation.robot_conditions import RolloutLimits
from robomill.evaluation.rollouts import model_policy
from robomill.inference.continuation import UnderWay, blended
from robomill.inference.control_chunks import ChunkQueue
from robomill.inference.control_guard import StopGuard
from robomill.inference.export import LoadedModel
from robomill.inference.limits import ActionLimits
from robomill.inference.motion import motion_in
from robomill.inference.observations import TrustedObservation
from robomill.inference.pipeline import InferencePipeline
from robomill.inference.predictor import EpisodeMemory, Predictor
from robomill.models.encoders.codec import Pixels
from robomill.utils.errors import RobomillError

STEPS, PATIENT = 6, 30
SEEN = TrustedObservation(state=np.array([40.0, -30.0]))
OLD = np.array([[50.0, -20], [52, -21], [54, -22], [56, -23]])


def stats_of(channels, rotations=None):
    ranges = {
        "min": -40,
        "max": 60,
        "q01": -40,
        "q99": 60,
        "mean": 1,
        "std": 20.0,
        "constant": False,
    }
    return ChannelStats(**{k: [v] * channels for k, v in ranges.items()}, rotations=rotations)


def predictor_of(head="regression", channels=2, rotations=None, sampling=None, **actions):
    usual = {"column": "action", "state": None, "anchors": None, "normalizer": "z_score"}
    blueprint = visuomotor_blueprint(views=0, chunk=STEPS, head=head)
    blueprint = replace(
        blueprint,
        samples=replace(blueprint.samples, actions=ActionInput(**usual | actions)),
        action_stats=stats_of(channels, rotations),
        state_stats=stats_of(2),
    )
    pipeline = InferencePipeline(
        random_model(Family(blueprint, {}, [])).eval(),
        Pixels(),
        sampling or SamplingConfig(steps=3),
        negative=None,
        device=torch.device("cpu"),
        bf16=False,
    )
    return Predictor(pipeline, None)


@pytest.mark.parametrize("actions", [{}, {"state": "state"}, {"state": "state", "order": [1, 0]}])
def test_blending_fades_from_the_old_chunk_to_the_new_in_the_robots_units(actions):
    model = LoadedModel(predictor_of(**actions))
    new = model.predict(SEEN)["action"]
    found = model.predict(SEEN, under_way=OLD, delay=2)["action"]
    np.testing.assert_array_equal(found[:2], OLD[:2])
    expected = [(OLD[2] + new[2]) / 2, *new[3:]]
    np.testing.assert_allclose(found[2:], expected, atol=1e-4)


@pytest.mark.parametrize("center", [0.0, np.pi])
def test_an_angle_is_blended_across_the_wrap_and_not_through_zero(center):
    angle = FittedRotation(kind="angle", channels=[0], center=[center], home=[0.0])
    transform = predictor_of(channels=1, rotations=[angle]).processor.action_transform
    chunk = transform(np.full((3, 1), -3.0), None)
    old = UnderWay(np.array([[3.0], [3.1]]), delay=1)
    found = transform.restore(blended(chunk, old, transform, None), None)[1:]
    assert np.exp(1j * found[:, 0]) == pytest.approx(np.exp([1j * (np.pi + 0.05), -3j]), abs=1e-5)


@pytest.mark.parametrize("head", ["regression", "flow"])
def test_with_a_layout_the_actions_under_way_are_in_the_robots_own_channels(head):
    model = predictor_of(head, channels=20, layout=ActionLayout(rotation="quaternion_xyzw"))
    old = np.tile([1, 2, 3, 0.6, 0, 0, -0.8, 1], (4, 1))
    found = model.predict(SEEN, under_way=UnderWay(old, 2))["action"]
    np.testing.assert_array_equal(found[:2], old[:2])
    np.testing.assert_allclose(np.linalg.norm(found[:, 3:7], axis=1), np.ones(STEPS))


@pytest.mark.parametrize("head", ["regression", "flow"])
def test_each_episode_of_a_batch_continues_its_own_actions(head):
    model = predictor_of(head, state="state")
    running = [UnderWay(OLD, 1), UnderWay(OLD[:0]), UnderWay(OLD[1:], 9), UnderWay([*OLD] * 3, 2)]
    together = model.predict_many([SEEN] * 4, [7] * 4, under_way=running)
    for answer, own in zip(together, running, strict=True):
        alone = model.predict(SEEN, seed=7, under_way=own)["action"]
        np.testing.assert_allclose(answer["action"], alone, atol=1e-3)
    plain = model.predict(SEEN, seed=7)["action"]
    np.testing.assert_allclose(together[1]["action"], plain, atol=1e-3)


def test_continuing_takes_the_place_of_temporal_ensembling():
    model = predictor_of(sampling=SamplingConfig(ensemble=EnsembleConfig(every=2)))
    memory, running = EpisodeMemory(), UnderWay(OLD, 1)
    assert len(model.predict(SEEN, memory=memory)["action"]) == 2
    found = model.predict(SEEN, memory=memory, under_way=running)["action"]
    np.testing.assert_array_equal(found, predictor_of().predict(SEEN, under_way=running)["action"])
    assert not memory.chunks  # they would be for other steps by the next call


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"under_way": OLD[0]}, r"under_way is \(2,\), not \(steps, 2\)"),
        ({"under_way": OLD * np.nan}, "not all values are finite"),
        ({"under_way": "left"}, "no array of numbers"),
        ({"under_way": OLD, "delay": -1}, "The delay -1 is no whole number"),
        ({"under_way": OLD, "delay": 0.1}, "The delay 0.1 is no whole number"),
        ({"delay": 2}, "delay=2 needs under_way"),
    ],
)
def test_what_cannot_be_continued_is_refused(arguments, message):
    with pytest.raises(RobomillError, match=message):
        LoadedModel(predictor_of()).predict(SEEN, **arguments)


def test_a_prefix_is_given_to_the_model_relative_to_the_new_state(monkeypatch):
    model, batches = predictor_of("flow", state="state", order=[1, 0]), []
    predict = model.pipeline._model.predict
    monkeypatch.setattr(
        model.pipeline._model, "predict", lambda *given: batches.append(given[0]) or predict(*given)
    )
    model.predict(SEEN, under_way=UnderWay(OLD, 2))
    assert batches[0]["held"].tolist() == [[True] * 2 + [False] * 4]
    expected = (OLD[:2] - SEEN["state"] - 1)[:, ::-1] / 20
    np.testing.assert_allclose(batches[0]["prefix"][0, :2], expected, atol=1e-6)


@pytest.mark.parametrize("continues", [False, True])
@pytest.mark.parametrize(("execute", "delay"), [(2, 2), (3, 1), (3, 2), (3, 3)])
def test_a_delayed_rollout_executes_the_actions_that_the_control_loop_would(
    execute, delay, continues
):
    model = predictor_of("flow", state="state")
    loop = LoopConfig(environment="toy", execute=execute, delay=delay, continue_chunks=continues)
    facts = EnvSpec(2, None, None, View({}, np.zeros(2)))

    def on_a_robot(state):
        """Plays the control loop's queue, and lets each reply through after `delay` steps."""
        replies, done = Semaphore(), []

        def infer(request):
            assert replies.acquire(timeout=PATIENT)
            running = UnderWay(request["under_way"], delay) if continues else None
            seen = TrustedObservation(state=request["state"])
            return {"actions": model.predict(seen, seed=request["at"], under_way=running)["action"]}

        def request():
            return {"state": done[-1] if done else state, "at": len(done)}

        served = SimpleNamespace(infer=infer, metadata={"chunk_steps": STEPS, "action_dim": 2})
        with closing(ChunkQueue(served, StopGuard(list), 1e-3, execute, PATIENT)) as queue:
            queue.start(request, PATIENT)
            for step in range(3 * execute):
                if step > execute and (step - delay) % execute == 0:
                    replies.release()
                    queue.submit(list).result(PATIENT)  # which runs after the reply
                done.append(queue.next(request, 0, pytest.fail).values)
            replies.release()
        return done

    policy, states, found = model_policy(model, loop, facts), [OLD[0], -OLD[0]], []
    for step in range(0, 3 * execute, execute):
        seen = [Observed(seed, {0: View({}, state)}) for seed, state in enumerate(states)]
        found.append(policy(seen, [step] * 2)[:, :execute])
        states = found[-1][:, -1]
    np.testing.assert_allclose(
        np.hstack(found), [on_a_robot(OLD[0]), on_a_robot(-OLD[0])], atol=0.01
    )


def test_with_limits_a_chunk_continues_the_actions_that_are_really_executed(monkeypatch):
    model, told = predictor_of("flow"), []
    predict = model.predict_many
    monkeypatch.setattr(model, "predict_many", lambda *own: told.extend(own[3]) or predict(*own))
    motion = replace(motion_in(model.pipeline.blueprint, None), step=[0.01] * 2)
    limits = RolloutLimits(ActionLimits(motion, LimitsConfig()), 2)
    loop = LoopConfig(environment="toy", execute=2, delay=2)
    policy = model_policy(model, loop, EnvSpec(2, None, None, View({}, np.zeros(2))), limits)
    seen = [Observed(0, {0: View({}, OLD[0])})]
    first, second = (
        [limits.each_action(seen[0], row) for row in limits.around(policy)(seen, [seed])[0]]
        for seed in range(2)
    )
    np.testing.assert_allclose(np.abs(second[0] - first[1]), 0.015, atol=1e-3)
    np.testing.assert_array_equal(told[1].actions[:2], second)


def test_guidance_works_in_inference_mode_too():
    model = predictor_of("flow", sampling=SamplingConfig(steps=3, prefix_guidance=5))
    usual = model.predict(SEEN, under_way=UnderWay(OLD, 2))["action"]
    with torch.inference_mode():
        found = model.predict(SEEN, under_way=UnderWay(OLD, 2))["action"]
    np.testing.assert_array_equal(found, usual)
    inpainted = predictor_of("flow").predict(SEEN, under_way=UnderWay(OLD, 2))["action"]
    assert not np.allclose(found[2:], inpainted[2:])
