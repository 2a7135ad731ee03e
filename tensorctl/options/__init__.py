"""Declaring options, those that commands share, and reading their values."""
