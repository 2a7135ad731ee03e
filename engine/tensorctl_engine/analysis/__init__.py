"""Statistics, comparison and explanations, streamed over blocks."""
