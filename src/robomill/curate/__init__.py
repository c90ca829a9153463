"""Judging episodes: audit, filter, split and statistics."""
