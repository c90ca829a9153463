"""The results folder: specs, manifests, locks and training runs."""
