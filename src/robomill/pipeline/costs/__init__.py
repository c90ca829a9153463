"""Estimates what a plan needs, before any job has run: GPU memory, disk space and time."""
