"""Finding, from their values, which tensor of a port is which tensor of its original."""
