"""The `--policy.*` options of a robomill policy."""

from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.utils.constants import ACTION

SERVED = Path("robomill serve")
"""Stands for the path of a served policy, since lerobot-rollout requires one."""
NO_TRAINING = "LeRobot can run a robomill policy, but not train it. Train it with robomill run."


@PreTrainedConfig.register_subclass("robomill")
@dataclass
class RobomillConfig(PreTrainedConfig):
    """Names an export or a server, and says how the robot corresponds to the training data."""

    server: str | None = None
    """The address of `robomill serve`, such as ws://127.0.0.1:8000, in place of an export."""
    timeout: float = 10
    """How many seconds the server may take to listen, and to reply."""
    n_action_steps: int | None = None
    """How many actions of a chunk are executed: by default as in the export's rollouts, or all."""
    state_names: list[str] | None = None
    """The robot's name for each channel of the recorded state, if the dataset had others."""
    action_names: list[str] | None = None
    """The same for the action."""
    fps: float | None = None
    """The rate to run at, if it is meant to differ from that of the training data."""
    flip: str | None = None
    """How to flip the robot's images, as `robomill serve --flip`."""
    limits: bool = True
    """Whether actions are kept to the recorded range and speed."""
    strict: bool = True
    """Whether images and states that are unlike the recordings are refused."""
    dataset: str | None = None
    """After training on a mixture, the source whose keys and units the robot has."""
    text_encoder: str | None = None
    """A folder with the text encoder of training, for a new prompt."""

    def __post_init__(self) -> None:
        super().__post_init__()
        # LeRobot reads these from the config, and the policy fills them in when it is loaded.
        self.chunk_size: int | None = None
        self.action_feature_names: list[str] | None = None
        if self.server:
            self._follow_server(self.server)

    @property
    def observation_delta_indices(self) -> None:
        return None

    @property
    def action_delta_indices(self) -> None:
        return None

    @property
    def reward_delta_indices(self) -> None:
        return None

    def get_optimizer_preset(self) -> NoReturn:
        raise NotImplementedError(NO_TRAINING)

    def get_scheduler_preset(self) -> NoReturn:
        raise NotImplementedError(NO_TRAINING)

    def validate_features(self) -> None:
        """Leaves the features to `RobomillPolicy.attach`, which knows their names too."""

    def _follow_server(self, server: str) -> None:
        """Asks for the actions' width, which lerobot-eval checks before it loads a policy."""
        import robomill  # here, since every command of LeRobot imports this module

        if not (self.limits and self.strict) or self.dataset or self.text_encoder:
            raise robomill.RobomillError(
                "With --policy.server, the limits, strict, dataset and text_encoder are the "
                "server's. Give them to robomill serve."
            )
        with robomill.connect(server, timeout=self.timeout) as client:
            shape = (client.metadata["action_dim"],)
        self.output_features = {ACTION: PolicyFeature(FeatureType.ACTION, shape)}
        self.pretrained_path = SERVED
