"""Rules that say how the tensors of a port pair with those of its original."""
