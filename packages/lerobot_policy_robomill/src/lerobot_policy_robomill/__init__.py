"""Registers robomill's policies with LeRobot, which finds the other modules by their names."""

from lerobot_policy_robomill.configuration_robomill import RobomillConfig

__all__ = ["RobomillConfig"]
