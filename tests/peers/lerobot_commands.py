"""Runs a Push-T export in lerobot-eval and lerobot-rollout. Exits with 1 if a check fails.

This runs outside CI, in the environment of docs/lerobot.md, with LeRobot's `pusht` extra:

    ../peer/bin/python tests/peers/lerobot_commands.py EXPORT [--episodes 50] [--only eval|rollout]

lerobot-eval plays the seeds of robomill's own rollouts, with the same noise, in its process and
through a server. lerobot-rollout drives LeRobot's simulated robot, and a robot of this script's,
whose joints and camera have other names and another order than the training data's.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import numpy as np
from lerobot.robots import Robot, RobotConfig

import robomill
from robomill.config.evaluation import LoopConfig
from robomill.envs.pusht.adapter import PushTEnvironment
from robomill.envs.vector import VectorEnv
from robomill.evaluation.rollouts import model_policy, summarise
from robomill.inference.export import open_export
from robomill.inference.lerobot_wiring import lerobot_camera
from robomill.inference.local_policy import LocalPolicy

PROGRAMS = Path(sys.executable).parent
FIRST_SEED, SECONDS, AS_ROBOT = 100_000, 4, "--as-robot"
NAMES = [f'--policy.{role}_names=["x.pos", "y.pos"]' for role in ("state", "action")]
failures = []


@RobotConfig.register_subclass("pusher")
@dataclass
class PusherConfig(RobotConfig):
    log: Path | None = None


class Pusher(Robot):
    """Push-T as a robot that lists y before x, and has a joint that the policy does not read."""

    config_class, name = PusherConfig, "pusher"
    is_calibrated, is_connected = True, False

    def __init__(self, config):
        super().__init__(config)
        self.log, self.world = config.log, PushTEnvironment()

    @property
    def observation_features(self):
        return {"y.pos": float, "lift.pos": float, "x.pos": float, "top": (96, 96, 3)}

    @property
    def action_features(self):
        return {"y.pos": float, "x.pos": float}

    def connect(self, calibrate=True):
        self.world.reset(FIRST_SEED)
        self.log.touch()
        self.is_connected = True

    def get_observation(self):
        cameras, (x, y) = self.world.observe()
        return {"x.pos": x, "y.pos": y, "lift.pos": -7000.0, "top": cameras["pixels"]}

    def send_action(self, action):
        target = [action["x.pos"], action["y.pos"]]
        self.world.step(np.array(target))
        with self.log.open("a") as log:
            print(json.dumps(target), file=log)
        return action

    def disconnect(self):
        self.is_connected = False

    def calibrate(self):
        pass

    def configure(self):
        pass


def as_robot():
    """Runs lerobot-rollout with the robot above, and with 0 as every seed of noise."""
    from lerobot.scripts.lerobot_rollout import main

    sys.argv.remove(AS_ROBOT)
    with patch("secrets.randbits", return_value=0):
        main()


def check(holds, finding, output=""):
    print("ok    " if holds else "FAILED", finding, flush=True)
    if not holds:
        failures.append(finding)
        print(output[-3000:])


def run(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode, done.stdout


@contextmanager
def served(export):
    """Starts robomill serve on a free port, and yields it with the options that name it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start = "from unittest.mock import patch; from robomill.cli.main import main\n"
    start += "with patch('secrets.randbits', return_value=0): main()"
    command = [sys.executable, "-c", start, "serve", str(export), "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            robomill.connect(url := f"ws://127.0.0.1:{port}", timeout=300).close()
            yield server, ["--policy.type=robomill", f"--policy.server={url}"]
        finally:
            server.kill()


def own_rollouts(export, execute, episodes):
    config, model = LoopConfig(environment="pusht", execute=execute), open_export(export)
    with VectorEnv(config, 1, episodes) as simulators:
        policy = model_policy(model, config, simulators.facts)
        offsets = model.processor.samples.clip.window.offsets.seen
        return simulators.play(policy, range(FIRST_SEED, FIRST_SEED + episodes), offsets)


def compare_eval(name, policy, ours, scratch):
    out = Path(tempfile.mkdtemp(dir=scratch))
    code, output = run(
        *[PROGRAMS / "lerobot-eval", *policy, "--env.type=pusht", f"--seed={FIRST_SEED}"],
        *[f"--eval.n_episodes={len(ours)}", f"--eval.batch_size={min(len(ours), 2)}"],
        *["--eval.use_async_envs=false", f"--output_dir={out}"],
    )
    if code:
        check(False, f"lerobot-eval {name} ran", output)
        return
    metrics = json.loads((out / "eval_info.json").read_text())["per_task"][0]["metrics"]
    successes, summary = np.array(metrics["successes"]), summarise(ours)
    same = successes == [episode.success for episode in ours]
    gaps = np.abs(np.subtract(metrics["max_rewards"], [e.figures["best_reward"] for e in ours]))
    low, high = summary["interval"]
    check(
        low <= successes.mean() <= high and np.median(gaps) < 0.01,
        f"lerobot-eval {name}: {successes.sum()} of {len(ours)} succeed, and "
        f"{summary['successes']} in robomill's rollouts ({low:.1%} to {high:.1%}). {same.sum()} "
        f"end alike, and {(gaps < 1e-3).sum()} have the same best reward to 0.001.",
    )


def expected_actions(export, execute, steps):
    """Plays the robot's episode with nothing of LeRobot or of the plug-in."""
    model, world, actions = robomill.load(export), PushTEnvironment(), []
    policy, waiting = LocalPolicy(model), []
    (camera,) = (key for key, own in policy.metadata["inputs"].items() if own["dtype"] == "uint8")
    ((state_key,),), width = policy.metadata["state_keys"], policy.metadata["state"]["width"]
    world.reset(FIRST_SEED)
    for _ in range(steps):
        cameras, state = world.observe()
        state = np.pad(state, (0, width - 2)).astype(np.float32)
        request = model.observe({camera: cameras["pixels"], state_key: state})
        if not waiting:
            request |= {"seed": 0} | ({"previous_action": actions[-1]} if actions else {})
            waiting = list(policy.infer(request)["actions"][:execute].astype(np.float32))
        actions.append(waiting.pop(0))
        world.step(actions[-1])
    return np.array(actions), camera


def robot_command(log, *options):
    return [
        *[sys.executable, __file__, AS_ROBOT, "--robot.type=pusher", f"--robot.log={log}"],
        *[f"--robot.calibration_dir={log.parent}", "--return_to_initial_position=false"],
        *["--play_sounds=false", *options],
    ]


def sent(log):
    return np.array([json.loads(line) for line in log.read_text().splitlines()]).reshape(-1, 2)


def check_rollout(export, execute, scratch):
    expected, camera = expected_actions(export, execute, 10 * SECONDS + 5)
    rename = f"--rename_map={json.dumps({'observation.images.top': lerobot_camera(camera)})}"
    local, matched = [f"--policy.path={export}"], [*NAMES, rename, "--fps=10"]
    brief = f"--duration={SECONDS}"

    code, output = run(*robot_command(log := scratch / "refused", *local, brief))
    fixes = ["--rename_map", "--policy.state_names", "--policy.action_names", "--fps=10"]
    is_refused = code and not log.exists() and all(fix in output for fix in fixes)
    check(is_refused, "A robot with other names and rate is refused before it connects.", output)

    def check_sync(name, policy):
        code, output = run(*robot_command(log := scratch / name, *policy, *matched, brief))
        found = sent(log) if log.exists() else np.zeros((0, 2))
        gap = np.abs(found - expected[: len(found)]).max(initial=0)
        check(
            not code and len(found) > execute and gap < 0.01,
            f"lerobot-rollout {name}: {len(found)} actions, within {gap:.1g} px of robomill's.",
            output,
        )

    check_sync("in its process", local)
    rtc = ["--inference.type=rtc", "--inference.queue_threshold=8"]
    code, output = run(*robot_command(log := scratch / "rtc", *local, *matched, *rtc, brief))
    found = sent(log) if log.exists() else np.zeros((0, 2))
    is_driven = (
        not code and len(found) > 2 * execute and np.allclose(found[0], expected[0], atol=0.01)
    )
    check(is_driven, f"lerobot-rollout with real-time chunking: {len(found)} actions.", output)

    sim = ["--robot.type=sim", "--robot.env.type=pusht", "--fps=10", "--play_sounds=false"]
    code, output = run(PROGRAMS / "lerobot-rollout", *local, *sim, brief)
    check(
        not code, "lerobot-rollout drives LeRobot's simulated robot, with no names given.", output
    )

    with served(export) as (server, remote):
        remote.append(f"--policy.n_action_steps={execute}")
        check_sync("through a server", remote)
        command = robot_command(log := scratch / "killed", *remote, *matched, "--duration=60")
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as rollout:
            while rollout.poll() is None and not (log.exists() and log.stat().st_size):
                time.sleep(0.05)
            server.kill()
            before, output = len(sent(log)), rollout.communicate()[1]
        more = len(sent(log)) - before
        is_stopped = rollout.returncode and more <= execute and "is closed" in output
        check(is_stopped, f"When the server dies, it stops after {more} more actions.", output)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("export", type=Path)
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--only", choices=["eval", "rollout"])
    options = parser.parse_args()
    export = options.export.resolve()
    execute = json.loads((export / "config.json").read_text())["n_action_steps"]
    execute = execute or LocalPolicy(robomill.load(export)).metadata["action_horizon"]
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        if options.only != "rollout":
            ours = own_rollouts(export, execute, options.episodes)
            compare_eval("in its process", [f"--policy.path={export}"], ours, scratch)
            with served(export) as (_, remote):
                remote.append(f"--policy.n_action_steps={execute}")
                compare_eval("through a server", remote, ours[:10], scratch)
        if options.only != "eval":
            check_rollout(export, execute, Path(scratch))
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(as_robot() if AS_ROBOT in sys.argv else main())
