"""The control loop, against a real server whose model a test scripts."""

import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack

import numpy as np
import pytest
from support.robots import listening
from support.worlds import ACTION, STATE, pictures, random_world

import robomill
from robomill.cli.serve import bound
from robomill.config.limits import DEFAULT_LIMITS
from robomill.inference import control, control_guard
from robomill.inference.control_guard import StopGuard
from robomill.inference.export import LoadedModel
from robomill.inference.served_policy import ServedPolicy
from robomill.utils.errors import RobomillError

RATE, CHUNK, PATIENT = 200, 8, 30


class Arm:
    """Goes to each target at once. `hooks` run in `observe`, by the number of actions so far."""

    def __init__(self, **hooks):
        self.actions, self.stops, self.stopped = [], [], threading.Event()
        self._hooks = {int(name[2:]): hook for name, hook in hooks.items()}
        self._state = np.zeros(2)

    def observe(self):
        self._hooks.pop(len(self.actions), lambda: None)()
        return {"camera 0": pictures(1)[0], STATE: self._state}

    def act(self, action):
        self.actions.append(action)
        self._state[:] = action  # as a driver reuses its buffer

    def stop(self):
        self.stops.append(len(self.actions))
        self.stopped.set()

    def run(self, policy, **options):
        options = {"steps": 20, "timeout": PATIENT} | options
        try:
            return robomill.control(policy, self.observe, self.act, self.stop, **options)
        finally:
            assert self.stops == [len(self.actions)], "One stop, and no action after it."


@pytest.fixture(scope="module")
def model():
    return random_world(frames=CHUNK + 1, relative=True, tasks={"forecast": 0, "policy": 1})


@pytest.fixture
def serve(model, monkeypatch):
    """Serves a policy that counts up from the state. `change` gets each chunk and its number."""
    with ExitStack() as held:

        def start(change=lambda chunk, number: chunk, limits=DEFAULT_LIMITS, key=None):
            def predict(observation, under_way=None, **others):
                start.calls.append((observation[STATE][0], under_way))
                chunk = observation[STATE] + np.arange(1, CHUNK + 1)[:, None] / 8
                return {ACTION: change(chunk, len(start.calls))}

            policy = ServedPolicy(model, fps=RATE, limits=limits)
            monkeypatch.setattr(policy, "warm_up", lambda: None)
            monkeypatch.setattr(model, "predict", predict)
            return f"ws://127.0.0.1:{held.enter_context(listening(policy, key))}"

        start.calls = []
        yield start


def counted(arm):
    return (8 * np.array(arm.actions).reshape(-1, 2)[:, 0]).tolist()


def test_the_next_chunk_is_computed_while_the_last_one_runs_and_no_step_is_repeated(serve):
    has_moved_on = threading.Event()
    arm = Arm(at7=has_moved_on.set)

    def slow(chunk, number):
        assert number != 2 or has_moved_on.wait(PATIENT)
        return chunk

    report = arm.run(serve(slow), execute=4)
    assert counted(arm) == list(range(1, 21))
    assert (report.steps, report.limited_steps, report.rate) == (20, 0, RATE)
    (_, nothing), (state, (under_way, delay)) = serve.calls[:2]
    assert not len(nothing.actions) and state == 4 / 8
    assert (8 * under_way[:, 0]).tolist() == [5, 6, 7, 8] and 1 <= delay <= 4


def test_late_steps_are_reported_and_not_made_up_for(serve):
    def slow(chunk, number):
        time.sleep(0.1 * (number == 2))
        return chunk

    arm = Arm(at14=lambda: time.sleep(0.05))
    report = arm.run(serve(slow))
    assert counted(arm) == list(range(1, 21))
    assert report.late[14] >= 0.05 and report.latencies[1] >= 0.1
    assert "20 steps at 200 Hz" in str(report) and "late (by up to" in str(report)


@pytest.mark.parametrize("limits", [DEFAULT_LIMITS, None], ids=["server", "loop alone"])
def test_a_wild_policy_is_limited_and_the_report_says_so(serve, limits):
    arm = Arm()
    report = arm.run(serve(lambda chunk, _: chunk * [1, -1e6], limits), steps=3)
    assert np.abs(np.diff(np.r_[0, np.array(arm.actions)[:, 1]])).max() == pytest.approx(1.5)
    assert report.limited == {"range": {}, "speed": {"channel 1": 3}}
    assert "3 limited (speed: channel 1 3)" in str(report)


@pytest.mark.parametrize(
    ("broken", "limits", "message"),
    [
        (lambda chunk: chunk * np.nan, DEFAULT_LIMITS, "refused the request: .* not all .* finite"),
        (lambda chunk: chunk * np.inf, None, "not all values are finite"),
        (lambda chunk: chunk[:3], None, r"are \(3, 2\), not \(8, 2\)"),
        (lambda chunk: 1 / 0, None, "failed with ZeroDivisionError"),
    ],
)
def test_a_failing_policy_stops_the_robot(serve, broken, limits, message):
    arm, url = Arm(), serve(lambda chunk, number: broken(chunk) if number == 2 else chunk, limits)
    with pytest.raises(RobomillError, match=message) as caught:
        arm.run(url, limits=False)
    assert counted(arm) == list(range(1, len(arm.actions) + 1)) and len(arm.actions) <= CHUNK
    assert caught.value.__notes__[0].startswith(f"The loop called stop() after {len(arm.actions)}")


@pytest.mark.slow
def test_a_stalled_policy_stops_the_robot_at_the_end_of_its_chunk(serve):
    arm = Arm()

    def stall(chunk, number):
        assert number == 1 or arm.stopped.wait(PATIENT)
        return chunk

    with pytest.raises(RobomillError, match=r"no chunk within timeout=0\.5 s"):
        arm.run(serve(stall), timeout=0.5)
    assert counted(arm) == list(range(1, CHUNK + 1))


@pytest.mark.slow
def test_a_hanging_driver_gets_the_robot_stopped_from_another_thread(serve):
    arm = Arm(at2=lambda: arm.stopped.wait(PATIENT))
    with pytest.raises(RobomillError, match=r"observe\(\) did not return|overdue"):
        arm.run(serve(), timeout=0.3)
    assert len(arm.actions) == 2


@pytest.mark.slow
def test_an_overdue_action_is_never_sent(serve):
    arm = Arm(**{f"at{step}": lambda: time.sleep(0.2) for step in range(1, 4)})
    with pytest.raises(RobomillError, match="overdue, which is over timeout"):
        arm.run(serve(), timeout=0.35)
    assert len(arm.actions) <= 2


@pytest.mark.slow
def test_a_first_chunk_that_came_too_late_is_asked_for_again(serve):
    def slow(chunk, number):
        time.sleep(0.4 * (number == 1))
        return -chunk if number == 1 else chunk

    (arm := Arm()).run(serve(slow), steps=1, timeout=0.3)
    assert counted(arm) == [1]


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_stops_the_robot_and_interrupts_neither_the_driver_nor_the_stop(
    serve, number, raised
):
    class Impatient(Arm):
        def stop(self):
            signal.raise_signal(number)
            super().stop()

    finished, handler = [], signal.getsignal(number)
    arm = Impatient(at3=lambda: finished.append(signal.raise_signal(number)))
    with pytest.raises(raised):
        arm.run(serve())
    assert (len(arm.actions), len(finished), signal.getsignal(number)) == (3, 1, handler)


@pytest.mark.parametrize(("name", "paused"), [("x_vel", 0), ("x_torque", None)])
def test_a_velocity_is_set_to_0_while_a_chunk_is_overdue(serve, name, paused):
    class Coasting(Arm):
        def act(self, action):
            super().act(action)
            if not action[0]:
                has_paused.set()

    def slow(chunk, number):
        if number == 2:
            has_paused.wait(0.2 if paused is None else PATIENT)
        return np.full_like(chunk, 0.5)

    has_paused, arm = threading.Event(), Coasting()
    with robomill.connect(serve(slow)) as client:
        client.metadata["action_names"] = [name, "grip"]
        client.metadata["motion"] |= {"kinds": ["rate", "position"], "anchors": [None, 1]}
        report = arm.run(client, steps=CHUNK + 1)
    assert [own.tolist() for own in arm.actions[CHUNK:]] == [
        [own, 0.5] for own in (paused, 0.5) if own is not None
    ]
    assert report.steps == CHUNK + 1 and CHUNK in report.late


def test_a_command_that_gets_through_after_the_stop_is_stopped_again():
    calls, stopped = [], threading.Event()
    guard = StopGuard(lambda: (calls.append("stop"), stopped.set()))
    with guard.armed():
        guard.command(lambda: stopped.wait(PATIENT) and calls.append("move"), 0)
    assert calls == ["stop", "move", "stop"]


def test_a_stop_that_fails_in_the_watchdog_is_raised():
    stopped = threading.Event()
    guard = StopGuard(lambda: stopped.set() or 1 / 0)
    with pytest.raises(ZeroDivisionError, match="may still be moving"), guard.armed():
        guard.call("observe", lambda: stopped.wait(PATIENT), 0)


def test_a_stop_that_hangs_is_reported_meanwhile(monkeypatch):
    said, was_said = [], threading.Event()
    monkeypatch.setattr(control_guard, "SLOW_STOP_SECONDS", 0)
    monkeypatch.setattr(control_guard.log, "error", lambda m, _: (said.append(m), was_said.set()))
    StopGuard(lambda: was_said.wait(PATIENT)).stop()
    assert "may still be moving" in said[0]


@pytest.mark.parametrize("is_live", [False, True])
def test_a_camera_that_repeats_its_image_is_reported(serve, monkeypatch, caplog, is_live):
    class Reusing(Arm):
        def observe(self):
            buffer[0, 0, 0] = is_live * len(self.actions)
            return super().observe() | {"camera 0": buffer}

    buffer = pictures(1)[0].copy()
    monkeypatch.setattr(control, "FROZEN_SECONDS", 5 / RATE)
    Reusing().run(serve(), steps=9)
    assert caplog.text.count("camera 0 has not changed") == (not is_live)


def test_the_users_own_error_comes_through(serve):
    with pytest.raises(ZeroDivisionError):
        Arm(at3=lambda: 1 / 0).run(serve())


def test_a_state_that_is_not_finite_stops_the_robot_between_requests_too(serve):
    arm = Arm(at1=lambda: arm._state.fill(np.nan))
    with pytest.raises(RobomillError, match="state: not all values are finite"):
        arm.run(serve())
    assert len(arm.actions) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "steps=0 must be a whole number above 0"),
        ({"timeout": float("nan")}, "timeout=nan"),
        ({"execute": 9}, "a chunk has 8 steps"),
        ({"record": "trials"}, "record needs success"),
        ({"limits": False, "speed_factor": 2}, "speed_factor would have no effect"),
        ({"range_margin": -1}, "range_margin=-1"),
        ({"speed_factor": 2}, "the server's is 1.5. Serve with --speed-factor 2"),
        ({"previous_action": [0]}, "must be 2 finite numbers"),
    ],
)
def test_wrong_options_stop_the_robot_before_any_action(serve, options, message):
    with pytest.raises(RobomillError, match=message):
        (arm := Arm()).run(serve(), **options)
    assert not arm.actions


def test_a_connection_and_a_model_serve_several_episodes(model, serve):
    arm, loaded = Arm(), LoadedModel(model)
    with pytest.raises(RobomillError, match="states no frame rate"):
        Arm().run(loaded)
    report = arm.run(loaded, rate=RATE, until=lambda: len(arm.actions) == 6, success=lambda: True)
    assert (report.steps, report.success, len(report.latencies) > 0) == (6, True, True)
    with robomill.connect(serve()) as client:
        for arm in (Arm(), Arm()):
            arm.run(client, steps=5)  # which ends with a request under way
            assert counted(arm) == [1, 2, 3, 4, 5]


def test_the_client_says_why_it_has_no_reply(serve):
    may_end = threading.Event()
    url = serve(lambda chunk, _: may_end.wait(PATIENT) and chunk, key="sesame")
    with pytest.raises(RobomillError, match=r"401.*Set ROBOMILL_API_KEY"):
        robomill.connect(url)
    with robomill.connect(url, api_key="sesame") as client:
        client._timeout = 0.05
        with pytest.raises(RobomillError, match=r"gave no reply in 0\.05 s"):
            client.infer(Arm().observe())
        may_end.set()
        with pytest.raises(RobomillError, match="is closed"):  # and not given the late reply
            client.infer(Arm().observe())
    with bound("127.0.0.1", 0) as place, pytest.raises(RobomillError, match="Nothing listened"):
        robomill.connect(f"ws://127.0.0.1:{place.getsockname()[1]}", timeout=0.05)


@pytest.mark.slow
def test_a_robots_computer_needs_only_a_few_libraries(serve):
    program = f"""
import sys
import numpy as np
import robomill
before = set(sys.modules)
observation = {{"camera 0": np.full((16, 16, 3), 99, np.uint8), "state": [0, 0]}}
robomill.control("{serve()}", lambda: observation, id, tuple, steps=6, timeout=30)
print(*{{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    of_pydantic = {"pydantic_core", "annotated_types", "typing_extensions", "typing_inspection"}
    imported = {name for name in printed.stdout.split() if not name.startswith(("_", "cython"))}
    assert imported - of_pydantic <= {"robomill", "numpy", "msgpack", "websockets", "pydantic"}
