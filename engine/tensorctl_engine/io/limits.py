"""How much a file may ask for. Each limit is well above what real files need."""

MAX_TENSORS = 500_000
MAX_JSON_BYTES = 100_000_000  # the safetensors library's own limit; also for an index file
MAX_NPY_HEADER_BYTES = 1 << 20

MAX_PICKLE_STEPS = 10_000_000  # a tensor takes about 30
MAX_PICKLE_OBJECTS = 2_000_000  # dicts, lists and instances, each of which costs memory
MAX_NESTING = 200
MAX_NAME_LENGTH = 1024
# An object that is reached by many paths is listed under each, which can grow exponentially.
MAX_REVISITED_ENTRIES = 500_000

# A file may expand to this many bytes, by compression or by views that repeat their storage ...
FREE_EXPANSION_BYTES = 16 << 30
# ... and past that, to this multiple of what it stores.
MAX_EXPANSION_RATIO = 100
