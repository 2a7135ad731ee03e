"""Turning a report into output and an exit code, the same way for every command."""
