"""Quantised tensors, each decoded lazily into one float tensor."""
