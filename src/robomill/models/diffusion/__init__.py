"""Flow matching and its random draws."""
