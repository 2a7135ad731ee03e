"""Whether something that was not read may hold weights, by its name, first bytes and size."""

from __future__ import annotations

import os
import re
from collections.abc import Collection

from tensorctl_engine.formats.registry import FORMATS, is_container

_ENDINGS = "|".join(
    [
        *(
            re.escape(suffix[1:])
            for row in FORMATS
            for suffix in row.suffixes.split()
            if suffix != ".metadata"
        ),
        *(row.part_suffix[1:] for row in FORMATS if row.part_suffix),
        "tflite|litertlm|ort|onnx_data|onnxte?xt|pb|pt2|pte|ptl|jit|torchscript|ot|t7|sft|tensors?",
        "nemo|ggml|llamafile|mlmodel|engine|plan|trt|caffemodel|params|weights?|joblib|pickle|dill",
        r"skops|ubj|mat|hdf|nc|pdstates|pdema|mnn|rknn|dlc|dat|dump|data(-\d+-of-\d+)?",
        "(b?f|fp|b?float|u?int|[iu])(8|16|32|64)",
    ]
)
_WRAPPERS = r"(\.(gz|xz|bz2|zst|lz4|z|zip|tar))*$"
_WEIGHTS_LAST = re.compile(rf"(?i)\.({_ENDINGS}){_WRAPPERS}")
# Also model.pt.best and model.safetensors.part.
_WEIGHTS_ANYWHERE = re.compile(rf"(?i)\.({_ENDINGS})(?![a-z0-9])")
_DESCRIPTIONS = (".json", ".jsonl", ".txt", ".csv", ".metadata")
_TENSOR_WORD = re.compile(r"(?i)weight|bias|tensor|embed|logit")
_MODEL_WORD = re.compile(rf"{_TENSOR_WORD.pattern}|model|param|ckpt|checkpoint")
_HARMLESS_NAME = re.compile(
    r"(?i)^(readme|licen[cs]e|notice)(\.\w\w)?$|^(\.ds_store|thumbs\.db)$|^events\.out\.tfevents\.|"
    r"^(\w*tokenizer|vocab|spiece|spm|sentencepiece)[\w.]*\.model(\.v\w+)?$|^tokenizer\.bin$|"
    r"\.(md|rst|pdf|docx?|pptx?|xlsx?|od[pst]|html?|[ot]tf|woff2?|"
    r"png|jpe?g|gif|webp|svg|bmp|ico|tiff?|avif|heic|jxl|psd|eps|p[bgp]m|exr|"
    r"wav|mp3|flac|ogg|opus|m4a|aac|mp4|webm|mov|mkv|avi|spm|tiktoken|bpe|"
    r"py|pyc|sh|bat|so|whl|ipynb|lock|log|md5|sha\d+|sig|dvc|wandb|ya?ml|toml|ini|cfg|"
    rf"gitattributes){_WRAPPERS}|^(\w*tokenizer|vocab|merges)\w*\.(json|txt){_WRAPPERS}"
)
# Pictures, sound, documents, programs, and SentencePiece's list of tokens.
_HARMLESS_START = re.compile(
    rb"(?s)\x89PNG\r\n|\xff\xd8\xff[\xdb\xe0-\xee]|GIF8[79]a|RIFF.{4}(WAVE|WEBP|AVI )|%PDF-|"
    rb"\x7fELF|.{4}ftyp|\n.\n.[<\[]\w+[>\]]\x15"
)
_TEXT = re.compile(
    rb"[^\0-\x06\x0e-\x1a\x1c-\x1f]*|(\xff\xfe|\xfe\xff)(\0?[\t\n\r -~]\0?){8}.*", re.S
)
# What numpy.savetxt writes, or json.dump of a list under any keys.
_ONLY_NUMBERS = re.compile(rb'(?i)(#.*\n)*(\s*\{\s*"[^"]*"\s*:)*[-+\d.ejnaifty,;\s\[\](){}]+')
# Fewer may be a version, a date or a score.
_MANY_NUMBERS = re.compile(rb"(?i)(?:[,;\s\[\]()]++[-+]?(?:\d[-+\d.ej]*+|nan|inf(?:inity)?)){8}")
# Anything else that is binary and smaller than this is taken for a marker or a setting.
_SMALLEST_UNNAMED_BYTES = 1024

# Formats that are folders of many files, by a file that marks them.
_FOLDER_MARKERS = {
    "an Orbax checkpoint": ("_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"),
    "a Zarr store": (".zarray", ".zgroup", "zarr.json"),
    "a TensorFlow SavedModel": ("saved_model.pb",),
}


def is_harmless(path: str) -> bool:
    """Whether the name is that of a document, a picture, a tokenizer or the like."""
    return bool(_HARMLESS_NAME.search(os.path.basename(path)))


def may_hold_weights(path: str) -> bool:
    name = os.path.basename(path)
    if is_harmless(path):
        return False
    if _WEIGHTS_LAST.search(name) or not os.path.exists(path):
        return True
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            head = file.read(_SMALLEST_UNNAMED_BYTES)
    except OSError:
        return True
    if head.startswith(b"version https://git-lfs"):
        return True
    if (_WEIGHTS_ANYWHERE.search(name) or is_container(head)) and not name.endswith(_DESCRIPTIONS):
        return True
    if _TEXT.fullmatch(head):
        # Among words, numbers are as likely to be a log's or a configuration's.
        is_suspect = _ONLY_NUMBERS.fullmatch(head) or _TENSOR_WORD.search(name)
        return bool(is_suspect and _MANY_NUMBERS.search(head))
    if _HARMLESS_START.match(head):
        return False
    return len(head) == _SMALLEST_UNNAMED_BYTES or bool(_MODEL_WORD.search(name))


def folder_format(names: Collection[str]) -> str | None:
    """What a folder with these files is, where that is a format that is not read."""
    return next((what for what, marks in _FOLDER_MARKERS.items() if set(marks) & {*names}), None)
