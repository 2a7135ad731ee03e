"""CuPy, but for starting CUDA when it is imported, as Paddle's CUDA builds do."""

import cupy

__version__ = cupy.__version__
cupy.cuda.runtime.getDeviceCount()
