"""The side of `watch` that is outside the program. Its listener is `agent/listeners/watch/`."""
