"""The verdict on a quantised tensor: is its error what its encoding explains?"""

from tensorctl_engine.analysis.diff.quantized.compare import (
    compare_quantized,
    is_quantized,
    noise_judge,
)

__all__ = ["compare_quantized", "is_quantized", "noise_judge"]
