"""Adapts Meta-World for rollouts. The demonstrations are recorded through it too."""

import os
from typing import TYPE_CHECKING

from robomill.envs import metaworld
from robomill.envs.base import Environment, Outcome, Picture, Values, View
from robomill.envs.metaworld import CAMERA, FPS, INSTALL, MAX_STEPS, NO_EGL, Framing
from robomill.envs.metaworld.address import require_same_framing
from robomill.envs.metaworld.tasks import TASKS
from robomill.utils.errors import ConfigError, RobomillError, suggest

if TYPE_CHECKING:
    from robomill.config.data import Flip
    from robomill.config.evaluation import RolloutsConfig
    from robomill.data.reader import Listing

VIDEO_SIZE = 256  # px


class MetaWorldEnvironment(Environment):
    """Offers the 50 tasks, with one camera and a state of the hand's position and the gripper."""

    version = metaworld.VERSION
    packages = metaworld.PACKAGES
    action_channels = 4
    max_steps = MAX_STEPS
    fps = FPS
    tasks = tuple(TASKS.values())

    def __init__(self, *, image_size: int = Framing.image_size, crop: float = Framing.crop) -> None:
        """`Framing` describes the options."""
        try:
            Framing(image_size, crop)
        except ValueError as error:
            raise ConfigError(f"rollouts.options.{error}") from None
        try:  # here, so that planning loads no simulator
            from robomill.envs.metaworld.rendering import Camera
        except ModuleNotFoundError as error:
            raise ConfigError(f"Meta-World cannot be imported: {error}. {INSTALL}") from None
        except (AttributeError, ImportError) as error:
            if os.environ.get("MUJOCO_GL") != "egl":  # with which importing MuJoCo loads EGL
                raise
            raise RobomillError(NO_EGL.format(error=error)) from None
        self._task = self.tasks[0].name
        self._image_size = image_size
        self._camera = Camera(crop, max(image_size, VIDEO_SIZE))

    @classmethod
    def check_plan(
        cls, config: "RolloutsConfig", source: str, listing: "Listing", flip: "Flip"
    ) -> None:
        """Raises if the images would be flipped or framed otherwise than the demonstrations'."""
        super().check_plan(config, source, listing, flip)
        require_same_framing(source, config.options)

    def select_task(self, name: str) -> None:
        if name not in TASKS:
            raise ConfigError(f"Meta-World has no task {name!r}. {suggest(name, TASKS)}")
        self._task = name

    def reset(self, seed: int) -> None:
        from robomill.envs.metaworld.simulator import Simulation

        self._simulation = Simulation(self._task, seed)

    def step(self, action: Values) -> Outcome:
        return self._simulation.step(action)

    def observe(self) -> View:
        image = self._camera.render(self._simulation, self._image_size)
        return View({CAMERA: image}, self._simulation.state)

    def picture(self) -> Picture:
        return self._camera.render(self._simulation, VIDEO_SIZE)

    def close(self) -> None:
        self._camera.close()
