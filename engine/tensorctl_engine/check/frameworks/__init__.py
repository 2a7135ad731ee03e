"""The adapters. They hold source text only: no framework is imported outside a worker."""

from tensorctl_engine.check.frameworks.cupy import CUPY
from tensorctl_engine.check.frameworks.engine import ENGINE
from tensorctl_engine.check.frameworks.jax import JAX
from tensorctl_engine.check.frameworks.numpy import NUMPY
from tensorctl_engine.check.frameworks.paddle import PADDLE
from tensorctl_engine.check.frameworks.torch import TORCH

FRAMEWORKS = {framework.name: framework for framework in (ENGINE, NUMPY, PADDLE, TORCH, JAX, CUPY)}
