"""Exporting a trained model, and using it."""
