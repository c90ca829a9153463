"""What a recording holds. The planner reads this before there is one, without the simulator."""

VERSION = 1  # raise it whenever the same seed would give another recording
FPS = 10
CAMERA = "observation.image"
STATE = "observation.state"
ACTION = "action"
