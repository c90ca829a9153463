"""Counts the steps that the control loop misses, with a server at the end of a slow link.

    python benchmarks/control_loop.py MODEL [--steps 3000] [--rate 30] [--latency-ms 100]

MODEL is any policy that `robomill serve` takes. The robot is a stand-in that goes to each target at
once, and sends noise of the recorded size as its images. Half of the added latency comes before
each request, and half after its reply. The exit code is 1 if a step was late.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import robomill
from robomill.inference.client import PolicyClient


class DistantClient(PolicyClient):
    latency = 0.0

    def infer(self, request):
        time.sleep(self.latency / 2)
        reply = super().infer(request)
        time.sleep(self.latency / 2)
        return reply


class StandIn:
    def __init__(self, metadata):
        self.times, self._observation, rng = [], {}, np.random.default_rng(0)
        for key, entry in metadata["inputs"].items():
            if entry["dtype"] == "uint8":
                shape = entry.get("recorded_shapes", [entry["shape"][-3:]])[0]
                self._observation[key] = rng.integers(0, 256, shape, np.uint8)
            else:
                self._observation[key] = np.mean([entry["min"], entry["max"]], axis=0)
        self._state = next((self._observation.get(w[0]) for w in metadata["state_keys"]), None)
        self._anchors = metadata["motion"]["anchors"]

    def observe(self):
        return self._observation

    def act(self, action):
        self.times.append(time.monotonic())
        for value, anchor in zip(action, self._anchors, strict=True):
            if anchor is not None and self._state is not None:
                self._state[anchor] = value


def run(url, options):
    with DistantClient(url, None, 60) as client:
        client.latency, facts = options.latency_ms / 1000, client.metadata
        robot = StandIn(facts)
        report = robomill.control(
            client,
            robot.observe,
            robot.act,
            stop=lambda: None,
            task=next(iter(facts["prompts"]), None),
            steps=options.steps,
            rate=options.rate,
            previous_action=np.mean([facts["action_min"], facts["action_max"]], axis=0),
        )
    gaps = 1000 * np.diff(robot.times)
    print(report)
    print(
        f"Between actions: median {np.median(gaps):.1f} ms, from {gaps.min():.1f} to "
        f"{gaps.max():.1f}. Replies: median {1000 * np.median(report.latencies):.0f} ms."
    )
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--rate", type=float, default=30)
    parser.add_argument("--latency-ms", type=float, default=100)
    options = parser.parse_args()
    program = Path(sys.executable).with_name("robomill")
    command = [program, "serve", options.model, "--port=0", "--no-strict"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            if not (line := server.stdout.readline()):
                sys.exit("The server did not start.")
            report = run(line.split()[-1], options)
        finally:
            server.terminate()
    sys.exit(bool(report.late))


if __name__ == "__main__":
    main()
