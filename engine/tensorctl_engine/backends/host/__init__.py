"""Arithmetic on blocks of host memory, with NumPy."""
