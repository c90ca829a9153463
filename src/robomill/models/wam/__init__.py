"""World-action models: a video expert learns the future, and an action expert reads its keys."""
