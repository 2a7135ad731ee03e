"""From what the user typed to its files: references, folders, shards and models."""
