"""What an expert would write with gguf-py: python quantized_peer.py FILE.gguf [ORIGINAL]

Alone, it lists the tensors. With the original, it prints each one's rel_l2 and its worst row's.
"""

import sys

import gguf
import numpy as np

reader = gguf.GGUFReader(sys.argv[1])
if len(sys.argv) == 2:
    for tensor in reader.tensors:
        print(tensor.name, tensor.tensor_type.name, *tensor.shape[::-1])
else:
    import ml_dtypes  # noqa: F401  (lets safetensors read bfloat16)
    from safetensors import safe_open

    with safe_open(sys.argv[2], "numpy") as originals:
        for tensor in reader.tensors:
            original = originals.get_tensor(tensor.name).astype(np.float32)
            error = gguf.dequantize(tensor.data, tensor.tensor_type)
            error -= original
            lost, held = np.vecdot(error, error), np.vecdot(original, original)
            print(tensor.name, (lost.sum() / held.sum()) ** 0.5, (lost / held).max() ** 0.5)
