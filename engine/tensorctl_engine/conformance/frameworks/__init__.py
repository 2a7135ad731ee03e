"""The adapters. They hold source text only: no framework is imported outside a worker."""

from tensorctl_engine.conformance.frameworks.cupy import CUPY
from tensorctl_engine.conformance.frameworks.engine import ENGINE
from tensorctl_engine.conformance.frameworks.jax import JAX
from tensorctl_engine.conformance.frameworks.numpy import NUMPY
from tensorctl_engine.conformance.frameworks.paddle import PADDLE
from tensorctl_engine.conformance.frameworks.torch import TORCH

FRAMEWORKS = {framework.name: framework for framework in (ENGINE, NUMPY, PADDLE, TORCH, JAX, CUPY)}
