"""Finding out why two tensors differ."""
