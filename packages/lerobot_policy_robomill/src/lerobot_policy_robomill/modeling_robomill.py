"""A LeRobot policy that asks a robomill export, or a server, for its actions."""

from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Self

import numpy as np
import torch
from lerobot.policies import PreTrainedPolicy
from lerobot.utils.constants import OBS_STATE
from torch import Tensor

import robomill
from lerobot_policy_robomill.configuration_robomill import NO_TRAINING, SERVED, RobomillConfig
from robomill.config.data import MAIN
from robomill.config.limits import DEFAULT_LIMITS
from robomill.inference.control_chunks import RobotPolicy
from robomill.inference.lerobot_episodes import Episodes
from robomill.inference.lerobot_wiring import RobotDescription, RobotStep, Wiring, WiringOptions
from robomill.inference.local_policy import LocalPolicy

Batch = dict[str, Any]


class RobomillPolicy(PreTrainedPolicy):
    """Takes LeRobot's observations as they come, and gives actions in the robot's units."""

    config_class = RobomillConfig
    name = "robomill"

    def __init__(self, config: RobomillConfig, **_: Any) -> None:
        super().__init__(config)
        self._action_queue: deque[Tensor] = deque()
        self._last_action: Tensor | None = None
        self._episodes = episodes = Episodes(_connector(config), config.n_action_steps)
        config.n_action_steps, config.chunk_size = episodes.execute, episodes.chunk_steps
        config.n_obs_steps = episodes.history_steps
        config.action_feature_names = config.action_names or episodes.metadata["action_names"]

    @classmethod
    def from_pretrained(
        cls,
        pretrained_name_or_path: str | Path,
        *,
        config: RobomillConfig | None = None,
        **options: Any,
    ) -> Self:
        """Opens an export's folder or Hub repository. robomill reads the weights, not LeRobot."""
        config = config or RobomillConfig.from_pretrained(pretrained_name_or_path, **options)
        config.pretrained_path = Path(pretrained_name_or_path)
        return cls(config)

    def attach(self, robot: RobotDescription) -> None:
        """Matches the robot's cameras and channels to the training data's, or refuses the robot."""
        config = self.config
        options = WiringOptions(config.state_names, config.action_names, config.fps, config.flip)
        self._episodes.attach(Wiring(self._episodes.metadata, robot, options))

    def reset(self) -> None:
        """Starts new episodes."""
        self._action_queue.clear()
        self._last_action = None
        self._episodes.reset()

    def select_action(self, batch: Batch, **_: Any) -> Tensor:
        """Returns the next action of each episode, and predicts a chunk if none is left."""
        self._observe(batch)
        last = None if self._last_action is None else self._last_action.numpy()
        if not self._action_queue:
            self._action_queue.extend(_as_tensor(self._episodes.next_steps(last)).unbind(1))
        planned = self._action_queue.popleft().numpy()
        self._last_action = _as_tensor(self._episodes.limited(planned, last))
        return self._last_action.clone()

    def supports_rtc(self) -> bool:
        return True

    def predict_action_chunk(
        self,
        batch: Batch,
        inference_delay: int | None = None,
        prev_chunk_left_over: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """Returns whole chunks, which continue the actions that are left of the last one."""
        self._observe(batch)
        left = None if prev_chunk_left_over is None else prev_chunk_left_over.cpu().numpy()
        return _as_tensor(self._episodes.next_chunks(left, inference_delay or 0))

    def forward(self, batch: Batch) -> NoReturn:
        raise NotImplementedError(NO_TRAINING)

    def get_optim_params(self) -> NoReturn:
        raise NotImplementedError(NO_TRAINING)

    def _observe(self, batch: Batch) -> None:
        images = {key: _as_bytes(batch[key]) for key in self._episodes.wiring.cameras.values()}
        states = batch[OBS_STATE].cpu().numpy() if OBS_STATE in batch else None
        count = len(next(iter(images.values())) if states is None else states)
        tasks = batch.get("task") or [""] * count
        self._episodes.observe(
            [
                RobotStep(
                    {key: own[row] for key, own in images.items()},
                    np.zeros(0) if states is None else states[row],
                    tasks[row],
                )
                for row in range(count)
            ]
        )


def _connector(config: RobomillConfig) -> Callable[[], RobotPolicy]:
    """Returns a function that gives a new connection to the model, with its own episode memory."""
    path = config.pretrained_path
    if not path or bool(config.server) != (path == SERVED):
        raise robomill.RobomillError(
            "Give either --policy.path=EXPORT, or --policy.type=robomill --policy.server=ADDRESS."
        )
    if config.server:
        return partial(robomill.connect, config.server, timeout=config.timeout)
    model = robomill.load(
        path,
        revision=config.pretrained_revision,
        device=config.device,
        dataset=config.dataset or MAIN,
        text_encoder=config.text_encoder,
        strict=config.strict,
    )
    connect = partial(LocalPolicy, model, DEFAULT_LIMITS if config.limits else None)
    connect().warm_up()
    return connect


def _as_bytes(images: Tensor) -> Any:
    """Undoes LeRobot's conversion of uint8 (B, H, W, 3) to floats in [0, 1] as (B, 3, H, W)."""
    if images.is_floating_point():
        images = (images * 255).round().clamp(0, 255).to(torch.uint8)
    return images.permute(0, 2, 3, 1).contiguous().cpu().numpy()


def _as_tensor(actions: Any) -> Tensor:
    return torch.tensor(actions, dtype=torch.float32)
