"""What made a recording. No argument or environment variable is read: they can hold secrets."""

from __future__ import annotations

import os
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_LIBRARIES = ("numpy", "transformers", "diffusers", "timm", "peft", "jax")


def _torch_gpu(torch: Any) -> str | None:
    return torch.cuda.get_device_name() if torch.cuda.is_initialized() else None


def _torch_autocast(torch: Any) -> str:
    devices = [each for each in ("cpu", "cuda") if torch.is_autocast_enabled(each)]
    return ", ".join(f"{each} {torch.get_autocast_dtype(each)}" for each in devices) or "off"


def _paddle_flag(name: str) -> Callable[[Any], object]:
    return lambda paddle: paddle.get_flags(name)[name]


# By the module that each function is given.
_SWITCHES: dict[str, dict[str, Callable[[Any], object]]] = {
    "torch": {
        "threads": lambda torch: torch.get_num_threads(),
        "gpu": _torch_gpu,
        "cpu capability": lambda torch: torch.backends.cpu.get_cpu_capability(),
        "float32 matmul precision": lambda torch: torch.get_float32_matmul_precision(),
        "cudnn tf32": lambda torch: torch.backends.cudnn.allow_tf32,
        "cudnn benchmark": lambda torch: torch.backends.cudnn.benchmark,
        "cudnn deterministic": lambda torch: torch.backends.cudnn.deterministic,
        "deterministic algorithms": lambda torch: torch.are_deterministic_algorithms_enabled(),
        "autocast": _torch_autocast,
    },
    "paddle": {
        "device": lambda paddle: paddle.get_device(),
        "threads": _paddle_flag("FLAGS_paddle_num_threads"),
        "cudnn deterministic": _paddle_flag("FLAGS_cudnn_deterministic"),
    },
    "jax": {
        "device": lambda jax: jax.devices()[0].device_kind,
        "matmul precision": lambda jax: jax.config.jax_default_matmul_precision or "default",
        "x64": lambda jax: jax.config.jax_enable_x64,
    },
}


def made_with(framework: str) -> dict[str, str]:
    main = getattr(sys.modules.get("__main__"), "__file__", None)
    found: dict[str, object] = {
        "script": main and os.path.basename(main),
        "framework": framework,
        "python": platform.python_version(),
        "machine": f"{sys.platform} {platform.machine()}",
    }
    for name in (framework, *_LIBRARIES):
        found[name] = getattr(sys.modules.get(name), "__version__", None)
    owner = "jax" if framework == "flax" else framework
    for name, read in _SWITCHES.get(owner, {}).items():
        with suppress(Exception):  # each release and each build lacks some
            found[name] = read(sys.modules[owner])
    return {name: str(value) for name, value in found.items() if value is not None}
