"""Pairing the tensors of two files, and judging each pair."""
