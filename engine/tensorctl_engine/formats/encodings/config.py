"""What the files beside a model's weights say of how they are quantised."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.validation import damaged, parse_json

# A quantization_config. It is empty where there is none, and else has a `quant_method`.
Config = Mapping[str, Any]

_CALIBRATION = re.compile(rb"(GPTQ|AWQ|SmoothQuant|AutoRound|SparseGPT|QuIP|SpinQuant)Modifier")


def read_config(files: Mapping[str, ByteSource]) -> Config:
    """`files` are those of one folder, by name."""
    model = _json_object(files.get("config.json"))
    if isinstance(mlx := model.get("quantization"), dict) and "group_size" in mlx:
        return {**mlx, "quant_method": "mlx"}
    holders = [each for each in (model, model.get("text_config")) if isinstance(each, dict)]
    keys = "quantization_config", "compression_config"
    config = next(filter(None, (holder.get(key) for holder in holders for key in keys)), None)
    if config is None:
        older = _json_object(files.get("quantize_config.json"))
        return older and {"quant_method": "gptq", **older}
    if not isinstance(config, dict):
        raise damaged(files["config.json"].name, "its quantization_config is not an object")
    # Only llm-compressor's recipe says how the weights were changed before they were rounded.
    recipe = files["recipe.yaml"].read_whole() if "recipe.yaml" in files else b""
    calibrated = bool(_CALIBRATION.search(recipe.replace(b"\0", b"")))
    return {"quant_method": None, **config, "calibrated": calibrated}


def _json_object(source: ByteSource | None) -> Config:
    if source is None:
        return {}
    if not isinstance(fields := parse_json(source.read_whole(), source.name, "its text"), dict):
        raise damaged(source.name, "it is not a JSON object")
    return fields


def cannot_dequantize(what: str, cause: str) -> FileError:
    return FileError(
        f"cannot dequantize {what}: {cause}; dequantize it with the library that wrote it, "
        "or read its parts as they are"
    )


def config_misfit(file: str, cause: str) -> FileError:
    return FileError(
        f"the quantization_config beside {file} does not fit the tensors: {cause}; "
        "a loader would misread the model, so mend the config or export again"
    )
