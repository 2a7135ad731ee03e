"""Stores that URLs name. Nothing here is imported until one is given."""
