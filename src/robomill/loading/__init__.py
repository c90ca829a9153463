"""From stored episodes to batches."""
