"""Checking a list of calls: the shipped one, or the user's."""
