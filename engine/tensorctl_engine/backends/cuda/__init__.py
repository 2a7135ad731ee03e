"""CUDA cards, through CuPy."""
