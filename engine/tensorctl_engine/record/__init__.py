"""Saving each layer's output while a PyTorch or Paddle program runs."""
