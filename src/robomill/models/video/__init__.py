"""The action-conditioned video world model."""
