"""From an experiment's name and overrides to a graph of identified steps."""
