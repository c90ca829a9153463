"""The trainable models. They see batches, never datasets."""
