"""One reader for each dataset format, all giving episodes."""
