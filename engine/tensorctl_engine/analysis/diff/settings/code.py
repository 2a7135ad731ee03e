"""The code that two models run. No tool can say that other code computes the same, so code that
differs is never a fault, but leaves no verdict."""

from __future__ import annotations

import ast
import posixpath
import re
import warnings
from collections.abc import Iterator
from typing import Any

from tensorctl_engine.analysis.diff.settings.setting import (
    Doubt,
    Finding,
    Setting,
    Words,
    first_difference,
)
from tensorctl_engine.core.side import Side
from tensorctl_engine.core.wording import some
from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.settings.files import Files, read_json, read_object, read_text

# Paddle's program, and the layers of a Keras model in HDF5, which are known by their hashes.
PROGRAM_METADATA = re.compile(r"(.*[./])?(program|model_config)")
_MODEL_SOURCE = re.compile(
    r"(model(ing)?|modular|configuration|tokenization|(image_)?processing|pipeline)(_\w+)?\.py"
)
_NAMING_CODE = ("config.json", "tokenizer_config.json", "preprocessor_config.json")
_SCRIPT_CLASS = re.compile(r"__torch__(?:\.\w+)+")
_MANGLING = re.compile(r"___torch_mangle_\d+\.")
# What Keras numbers anew in each process, and what only training uses.
_KERAS_DESCRIPTION = ("shared_object_id", "compile_config", "trainable", "build_config")


def compare_code(actual: Checkpoint, expected: Checkpoint) -> Iterator[Finding]:
    if actual.side_files and expected.side_files:
        yield from _python_files(actual.side_files, expected.side_files)
    ours, theirs = _script_classes(actual.code), _script_classes(expected.code)
    if ours and theirs:
        differing = [name for text, name in ours.items() if text not in theirs]
        differing = differing or [name for text, name in theirs.items() if text not in ours]
        yield _finding("TorchScript", differing and f"the class {some(differing, 3)}")
    for name in expected.code:
        if name.endswith("config.json") and name in actual.code:
            layers = (_keras_layers(read_json(side.code[name])) for side in (actual, expected))
            yield _finding("Keras config", first_difference(*layers))
    for name in filter(PROGRAM_METADATA.fullmatch, expected.metadata):
        if name in actual.metadata and _holds_programs(actual) and _holds_programs(expected):
            yield _finding(name, actual.metadata[name] != expected.metadata[name] and "its bytes")


def is_model_source(path: str, files: Files) -> bool:
    """Whether a loader may run this file of a folder, which is not so for a training script."""
    file = posixpath.basename(path)
    return file.endswith(".py") and bool(_MODEL_SOURCE.fullmatch(file) or _named_modules(files))


def _finding(name: str, where: object) -> Finding:
    if where:
        return Doubt(name, f"the code of {name} differs in {where}")
    return Setting(name, Words("the same code"), Words("the same code"), True)


def _holds_programs(side: Checkpoint) -> bool:
    return any(saved.format in ("hdf5", "paddle_inference") for saved in side.tensors)


def _python_files(actual: Files, expected: Files) -> Iterator[Finding]:
    for path in sorted(expected):
        if not is_model_source(path, expected):
            continue
        if path in actual:
            yield _finding(path, _first_changed_line(actual, expected, path))
        elif path in _named_modules(actual):
            lost = Setting(path, None, Words("the file that auto_map names"), False)
            yield lost._replace(unstated_in=Side.ACTUAL)


def _named_modules(files: Files) -> set[str]:
    """The Python files that `auto_map` has a loader run."""
    maps = [(read_object(files, name) or {}).get("auto_map") for name in _NAMING_CODE]
    return {f"{module}.py" for module in re.findall(r"'(\w+)\.\w+'", repr(maps))}


def _first_changed_line(actual: Files, expected: Files, path: str) -> str | None:
    """Comments and the layout of lines do not count."""
    texts = [read_text(side[path]) for side in (actual, expected)]
    if texts[0] == texts[1]:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            ours, theirs = (ast.unparse(ast.parse(text)).split("\n") for text in texts)
    except (MemoryError, RecursionError, SyntaxError, ValueError):
        ours, theirs = (text.split("\n") for text in texts)
    changed = (one or other for one, other in zip([*ours, ""], [*theirs, ""]) if one != other)  # noqa: B905
    return None if ours == theirs else f"'{next(changed, '').strip()[:80]}'"


def _script_classes(code: Files) -> dict[int, str]:
    """The name of each class by a hash of its text, in which the classes that it uses are hashes.

    Their names say nothing, as PyTorch numbers them by all that the process has traced before.
    """
    texts = {}
    for path in code:
        if found := re.search(r"code/(__torch__.*)\.py$", path):
            module = found[1].replace("/", ".")
            for text in re.split(r"(?m)^(?=class |def )", read_text(code[path]))[1:]:
                texts[f"{module}.{re.split(r'[ (:]', text)[1]}"] = text
    hashes: dict[str, int] = {}

    def hashed(name: str) -> int:
        if name not in hashes:
            hashes[name] = hash(_MANGLING.sub("", name))  # for a class that names itself
            text = _SCRIPT_CLASS.sub(lambda used: str(hashed(used[0])), texts.get(name, ""))
            hashes[name] = hash((hashes[name], text))
        return hashes[name]

    for name in texts:
        hashed(name)
    return {hashed(name): name.rpartition(".")[2] for name in texts}


def _keras_layers(config: Any) -> Any:
    """With each name numbered by its first use, as Keras counts on from the last model it built."""
    numbers: dict[str, str] = {}

    def plain(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {k: plain(v, k) for k, v in value.items() if k not in _KERAS_DESCRIPTION}
        if isinstance(value, list):
            return [plain(item, key) for item in value]
        if isinstance(value, str) and key in ("name", "keras_history", "output_layers"):
            return numbers.setdefault(value, f"name {len(numbers)}")
        return numbers.get(value, value) if key == "input_layers" and type(value) is str else value

    return plain(config)
