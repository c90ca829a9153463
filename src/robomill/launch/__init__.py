"""Starts the ranks of a training, and decides what follows when they stop."""
