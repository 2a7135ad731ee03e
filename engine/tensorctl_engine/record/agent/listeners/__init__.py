"""One module for each command that supervises a program. See `events.py`."""
