"""A toy suite, with the cameras and columns of `datasets`: walk to the corner that a task names.

It needs only NumPy, so that it also runs in a bare interpreter.
"""

import ctypes
import importlib
import sys
from pathlib import Path

import numpy as np

from robomill.plugins import Environment, Outcome, Task, View

CORNERS = "support.corners.Corners"
CUPS, DRAWER = "stack the cups", "open the <b>drawer</b> & wait"  # the texts of `datasets`
TASKS = [
    Task("near", CUPS, "easy"),
    Task("../<i>far</i>|", DRAWER, "easy"),
    Task("away", DRAWER, "<u>hard</u>"),
]
GOALS = dict(zip((task.name for task in TASKS), [(0, 0), (-2, 0), (-9, -9)], strict=True))
LIMITS = dict(zip(GOALS, [9, 8, 4], strict=True))


class Corners(Environment):
    version = 1
    action_channels, fps = 3, 10

    def __init__(self, tasks=TASKS, fault=None, log=None):
        self.tasks = [Task(*task) for task in tasks]
        self.fault, self.log = fault, log
        if fault == "import":
            importlib.import_module("corner_sim")

    def select_task(self, name):
        self.goal, self.max_steps = np.array(GOALS[name]), LIMITS[name]
        self.odd = self.fault if name == "away" else None
        self.max_steps = None if self.odd == "endless" else self.max_steps
        self.action_channels = 4 if self.odd == "channels" else 3
        if self.log:
            with Path(self.log).open("a") as file:
                print(name, file=file)

    def reset(self, seed):
        self.position = np.random.RandomState(seed).uniform(1, 9, 2)  # the same in every NumPy

    def step(self, action):
        if self.odd == "segfault":
            ctypes.string_at(0)
        self.position += np.clip(action[:2], -1, 1)
        distance = np.abs(self.position - self.goal).max()
        facts = {"numpy": int(np.__version__[0]), "libraries": "pydantic" in sys.modules}
        tells = self.fault == "tell" or self.odd == "measures"
        return Outcome(-distance, distance < 0.5, np.False_, facts if tells else {})

    def observe(self):
        side = 42 if self.odd == "camera" else 21
        image = np.zeros((side, side, 3), np.uint8)
        image[tuple(self.position.astype(int) % side)] = 255
        state = np.array([self.position[0], np.nan]) if self.fault == "hide" else self.position
        return View({"front": image[::-1]}, state)


class PinnedCorners(Corners):
    version = 1
    packages = ("corner-sim",)
