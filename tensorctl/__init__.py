"""The tensorctl command line: options in, a call to the engine, a report out."""

__version__ = "0.3.0"
