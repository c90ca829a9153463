"""The limits pass what was recorded, and hold back the rest, for each kind of action."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support.worlds import random_world

import robomill
from robomill.config.base import parse, plain
from robomill.config.limits import LimitsConfig, RecordedMotion
from robomill.inference.limits import ActionLimits
from robomill.inference.motion import measure_motion, motion_in
from robomill.utils.errors import RobomillError

TIGHT = LimitsConfig(range_margin=0, speed_factor=1)
ROWS = np.arange(40)[:, None]


def wave(middles, amplitude, lead=0):
    """Returns two episodes of a motion whose largest step is a fifth of the amplitude."""
    phases = 1.3 * np.arange(len(middles))
    return [middles + amplitude * np.sin((ROWS + lead) / 5 + phases + 0.83 * e) for e in range(2)]


def wrapped(angles):
    return (angles + np.pi) % (2 * np.pi) - np.pi


def measured(actions, states=None, names=()):
    """Returns the motion, once it has passed its own recordings without any margin."""
    episodes = list(zip(actions, states or [None] * len(actions), strict=True))
    motion = parse(RecordedMotion, plain(measure_motion(episodes, episodes, names, names)))
    limits = ActionLimits(motion, TIGHT)
    for rows, own in episodes[:8]:
        for at in range(0, len(rows), 20):
            state, before = None if own is None else own[at], rows[at - 1] if at else None
            found = limits(rows[at : at + 20], state, before)
            assert not (found.range.any() or found.speed.any())
            np.testing.assert_array_equal(found.actions, rows[at : at + 20])
    return motion


def limited(motion, asked, steps=1, state=None, previous=None, speedup=1):
    state = None if state is None else np.array(state, float)
    return ActionLimits(motion, TIGHT, speedup)(np.tile(asked, (steps, 1)), state, previous)


@pytest.fixture(scope="module")
def arm():
    """Two joints from 0 to 100 degrees. A step is up to 10, and the state lags by up to 20."""
    return measured(wave([50, 50], 50, lead=2), wave([50, 50], 50))


def test_a_jump_becomes_a_ramp_from_the_state_to_the_edge_of_the_range(arm):
    found = limited(arm, [127, 31], 10, state=[30, 30])
    assert found.actions[:, 0] == pytest.approx([50, 60, 70, 80, 90] + [100] * 5, abs=0.5)
    assert (found.actions[:, 1] == 31).all() and not found.speed[:, 1].any()
    assert found.range.tolist() == [[True, False]] * 10
    assert found.speed[:5, 0].all() and not found.speed[6:].any()


def test_the_margins_widen_the_range_and_the_speed(arm):
    found = ActionLimits(arm, LimitsConfig())(np.full((8, 2), 127), np.array([30, 30]))
    assert found.actions[[0, 1, -1], 0] == pytest.approx([60, 75, 110], abs=0.5)


def test_a_blocked_arm_is_not_pushed_harder_and_a_glitch_causes_no_jump(arm):
    blocked = limited(arm, [55, 30], state=[30, 30], previous=[49, 30])
    assert blocked.actions[0] == pytest.approx([50, 30], abs=0.2)
    glitch = limited(arm, [80, 80], state=[0, 80], previous=[80, 80])
    assert glitch.actions.tolist() == [[80, 80]] and not glitch.speed.any()


def test_a_state_whose_calibration_is_off_is_not_chased(arm):
    action = np.array([50.0, 50])
    for _ in range(5):
        action = limited(arm, [40, 50], state=action + 30, previous=action).actions[0]
    assert action.tolist() == [50, 50]


def test_a_robot_outside_the_range_may_stay_or_come_back_and_is_not_dragged(arm):
    for asked, expected in [(150, 150), (170, 150), (140, 140), (50, 130)]:
        found = limited(arm, [asked, 50], state=[150, 50])
        assert found.actions[0, 0] == pytest.approx(expected, abs=0.2)


def test_an_arm_that_moves_only_in_the_mirror_may_lead_its_state_as_far():
    actions, states = (wave([50] * 4, np.r_[50, 50, 50, 0.1], lead) for lead in (3, 0))
    episodes = list(zip(actions, states, strict=True))
    motion = measure_motion(episodes, episodes, declared=[0, 1, 2, 3], mirror=np.fliplr)
    assert motion.lead[3] == motion.lead[0] == pytest.approx(30, abs=1)


def test_a_faster_rate_gets_smaller_steps_and_a_slower_one_no_larger(arm):
    for speedup, expected in [(2, 35), (0.5, 40)]:
        found = limited(arm, [90, 30], previous=[30, 30], speedup=speedup)
        assert found.actions[0, 0] == pytest.approx(expected, abs=0.2)


@pytest.mark.parametrize("states", [None, wave([0.3, 0.1], 0.01)], ids=["none", "other units"])
def test_targets_that_no_state_follows_move_from_the_action_before(states):
    motion = measured(wave([50, 50], 50), states)
    assert (motion.kinds, motion.anchors) == (["position"] * 2, [None] * 2)
    assert limited(motion, [90, 0], previous=[0, 0]).actions[0, 0] == pytest.approx(10, abs=0.2)
    (gap,) = ActionLimits(motion, TIGHT).gaps(["pan", "lift"])
    assert gap.startswith("No state channel follows pan, lift, so only the range")


def test_deltas_keep_to_their_range_and_may_always_brake():
    deltas = wave([0.03, 0], 0.01)  # the first is never near 0
    motion = measured(deltas, [np.cumsum(own, axis=0) - own for own in deltas])
    assert motion.kinds == ["rate", "rate"]
    assert (limited(motion, [0, 0], previous=[0.04, 0.01]).actions == 0).all()
    assert limited(motion, [1, -1]).actions[0] == pytest.approx([0.04, -0.01], abs=1e-4)
    assert limited(motion, [1, -1], speedup=2).actions[0] == pytest.approx([0.02, -0.005], abs=1e-4)
    assert measured(deltas, names=["x_vel", "dyaw"]).kinds == ["rate", "rate"]


def test_a_binary_gripper_switches_at_once_and_a_parked_joint_is_approached():
    def rows(lead):
        rest = [np.full_like(ROWS, 90), ROWS + lead > 20, np.zeros_like(ROWS)]
        return [np.hstack([own, *rest]) for own in wave([50, 50, 50], 50, lead)]

    motion = measured(rows(2), rows(0))
    assert motion.kinds == ["position"] * 4 + ["switch"] * 2
    state = [50, 50, 50, 0, 0, 7]
    found = limited(motion, [50, 50, 50, 90, 1, 0], state=state, previous=state)
    assert found.actions[0] == pytest.approx([50, 50, 50, 10, 1, 0], abs=0.2)


def test_an_angle_that_wraps_is_limited_the_short_way_and_written_as_recorded():
    actions, states = ([wrapped(own) for own in wave([np.pi], 0.5, lead)] for lead in (1, 0))
    motion = measured(actions, states)
    assert not limited(motion, [-3.1], state=[3.1]).speed.any()
    found = limited(motion, [0.5], 7, state=[-3.0]).actions[:, 0]
    assert found == pytest.approx([-3.1, 3.08, 2.98, 2.88, 2.78, 2.68, 2.64], abs=0.01)
    further = limited(motion, [3.1 + 2 * np.pi], state=[3.1])
    assert further.actions[0, 0] == pytest.approx(3.1) and further.range.all()


def test_an_angle_that_first_wraps_on_the_robot_is_not_sent_the_long_way():
    motion = measured(wave([2.9, 1], 0.2, 1), wave([2.9, 1], 0.2), ["roll", "x"])
    found = limited(motion, [3.0, 1], state=[-3.13, 1])
    assert found.actions[0, 0] == pytest.approx(2 * np.pi - 3.13 - 0.04, abs=0.002)


def test_an_angle_is_not_sent_through_the_part_of_the_circle_that_it_never_entered():
    motion = measured(wave([0, 0], 2.5), names=["yaw", "x"])
    found = limited(motion, [-2.4, 0], previous=[2.4, 0])
    assert found.actions[0, 0] == pytest.approx(1.9, abs=0.01)


FORMS = {
    "quaternion": (
        lambda turn: turn.as_quat(canonical=True),
        lambda rows: Rotation.from_quat(rows),
    ),
    "6D": (
        lambda turn: turn.as_matrix()[..., :2, :].reshape(*turn.as_quat().shape[:-1], 6),
        lambda r: Rotation.from_matrix(
            np.stack([r[:, :3], r[:, 3:], np.cross(r[:, :3], r[:, 3:])], 1)
        ),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_rotation_turns_at_the_recorded_speed_and_stays_valid(form):
    write, read = FORMS[form]
    turns = [[Rotation.from_euler("xyz", e) for e in wave([np.pi, 0, 1], 0.6, n)] for n in (1, 0)]
    fastest = max((own[1:] * own[:-1].inv()).magnitude().max() for own in turns[0])
    motion = measured(*([write(turn) for turn in own] for own in turns))
    start, goal = turns[0][0][0], turns[0][0][15]
    found = limited(motion, write(goal), 25, state=write(start))
    path = Rotation.concatenate([start, read(found.actions)])
    assert max((b * a.inv()).magnitude() for a, b in pairwise(path)) <= 1.3 * fastest
    assert found.speed[0].all() and (found.actions[-1] == write(goal)).all()
    lengths = np.linalg.norm(found.actions, axis=1)
    assert lengths == pytest.approx(np.linalg.norm(write(goal)))
    for scale in (0, 100):
        found = limited(motion, scale * write(start), state=write(start))
        assert found.range.all() and np.linalg.norm(found.actions) == pytest.approx(lengths[0])
        assert (read(found.actions) * start.inv()).magnitude() <= 1.3 * fastest
    if form == "quaternion":
        assert not limited(motion, -write(start), state=write(start)).speed.any()


def test_a_model_without_the_statistics_gets_what_its_normalizer_knows():
    policy = {"tasks": {"forecast": 0, "policy": 1}}
    blueprint = random_world(**policy).processor.blueprint  # its statistics are from -1 to 1
    absolute = motion_in(blueprint, None)
    assert limited(absolute, [5, 0.5]).actions[0] == pytest.approx([1, 0.5], abs=1e-5)
    assert "No speed is known" in ActionLimits(absolute, TIGHT).gaps()[0]
    samples = blueprint.samples
    samples = replace(samples, actions=replace(samples.actions, state="state", anchors=[1, None]))
    relative = motion_in(replace(blueprint, samples=samples), None)
    found = limited(relative, [50, 50], 3, state=[0, 7])
    np.testing.assert_allclose(found.actions, [[8, 1]] * 3, atol=1e-5)


def test_what_is_no_action_is_refused(arm):
    with pytest.raises(RobomillError, match="not all values are finite"):
        limited(arm, [np.nan, 0])
    with pytest.raises(RobomillError, match="previous_action must be 2 finite numbers"):
        limited(arm, [0, 0], previous=[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "action", "state", "kinds", "anchored"),
    [
        ("pusht_zarr", "action", "state", "pp", 2),
        ("bridge", "action", "state", "rrrrrrs", 0),
        ("isaaclab_mimic", "actions", "state", "rrrrrrs", 0),
        ("droid_3view", "action", "state", "ppppppp", 7),
        ("droid_3view", "action.joint_velocity", "observation.state.joint_position", "r" * 7, 0),
        ("gr00t_gr1_sim", "action", "observation.state", ("p" * 7 + "s" * 15) * 2, 14),
    ],
)
def test_real_recordings_pass_untouched(real_data, name, action, state, kinds, anchored):
    episodes = list(robomill.open_dataset(real_data / name).values())
    motion = measured(*([e.column(key).astype(float) for e in episodes] for key in (action, state)))
    assert "".join(kind[0] for kind in motion.kinds) == kinds
    assert sum(anchor is not None for anchor in motion.anchors) == anchored
