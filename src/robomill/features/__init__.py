"""Frozen encoders: text encoders and video codecs."""
