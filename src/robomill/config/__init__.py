"""The configuration as dataclasses: every key, its default and its checks."""
