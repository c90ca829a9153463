"""Scores, videos and the report."""
