"""Sweeping a list of calls, the shipped one or the user's, with rules that need no oracle."""
