"""What lies beside the tensors and changes what a model computes, as each format states it."""
