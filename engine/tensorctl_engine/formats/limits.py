"""How much a file may ask for. Each limit is well above what real files need."""

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit; also for an index file
MAX_NPY_HEADER_BYTES = 1 << 16
MAX_TENSORS = 1_000_000
