"""The kinds of file that hold no weights. Any other file in a folder is read, or is unread."""

from __future__ import annotations

import os
import re

from tensorctl_engine.core.errors import FileError
from tensorctl_engine.formats.registry import HEAD_BYTES, is_recognised, row_by_suffix
from tensorctl_engine.io.sources import ByteSource
from tensorctl_engine.io.stores import Kind, open_file

_TEXT_SUFFIX = r"\.(json5?|ya?ml|txt)"
# Patterns for a whole name, in any case. It may also be compressed.
_NAMES = {
    "documents": r"(readme|licen[cs]e|notice|copying|model_card)([-_]\w+)?(\.\w\w|\.txt)?|"
    r".*\.(md|rst|pdf|docx?|pptx?|xlsx?|od[pst]|html?|bib|cff|[ot]tf|woff2?)",
    "pictures": r".*\.(png|jpe?g|gif|webp|svg|bmp|ico|tiff?|avif|heic|jxl|psd|eps|p[bgp]m|exr)",
    "sound and video": r".*\.(wav|mp3|flac|ogg|opus|m4a|aac|mp4|webm|mov|mkv|avi)",
    "programs": r".*\.(py|pyc|sh|bat|so|whl|ipynb)|requirements.*\.txt|(make|docker|model)file",
    "logs": r".*\.(log|wandb)|events\.out\.tfevents\..*|nohup\.out|slurm-.*\.out|metrics\.csv|"
    r"(.*[-_])?log\.(txt|csv|jsonl?)|trainer_state\.json|(all|train|eval|test)_results\.json",
    "tools' files": r".*\.(lock|md5|sha\d+|chk|sig|dvc)|(md5|sha\d+)sums(\.txt)?|"
    r"\.git(attributes|ignore|keep)|\.ds_store|thumbs\.db",
    "settings": rf"(.*[-_.])?(config|configuration|hparams|args|recipe)([-_.].*)?{_TEXT_SUFFIX}|"
    r"(model_index|modules|params|.*\.onnx)\.json|chat_template\.json|.*\.(jinja|toml|ini|cfg)",
    "tokenizers": r"(\w*tokenizer|vocab|merges|added_tokens|special_tokens_map|normalizer|tekken)"
    r"\w*\.(json|txt)|(\w*tokenizer|vocab|spiece|spm|sentencepiece)[\w.]*\.model(\.v\w+)?|"
    r"tokenizer\.bin|bpe\.codes|.*\.(spm|tiktoken|bpe)",
}
_NAME = re.compile(rf"(?is)({'|'.join(_NAMES.values())})(\.(gz|xz|bz2|zst|lz4|zip))?")
# The same kinds by their first bytes, and SentencePiece's list of tokens.
_START = re.compile(
    rb"(?s)\x89PNG\r\n|\xff\xd8\xff[\xdb\xe0-\xee]|GIF8[79]a|RIFF.{4}(WAVE|WEBP|AVI )|%PDF-|"
    rb"\x7fELF|.{4}ftyp|\n.\n.[<\[]\w+[>\]]\x15"
)
# The last kind is a note or a marker: short text with no figures to speak of.
_NOTE_NAME = re.compile(rf"(?is)\.?[^.]*|.*{_TEXT_SUFFIX}")
_MAX_NOTE_BYTES = 64 << 10
_MAX_NOTE_NUMBERS = 8


def has_harmless_name(path: str) -> bool:
    return bool(_NAME.fullmatch(os.path.basename(path)))


def kind_by_name(file: str) -> str | None:
    """Which of the harmless kinds a file of this name is, such as "settings"."""
    return next((kind for kind, names in _NAMES.items() if re.fullmatch(names, file, re.I)), None)


def is_harmless(path: str, kind: Kind) -> bool:
    """Whether the file at `path` need not be read. A known format's bytes overrule a name."""
    if kind is not Kind.FILE:
        return has_harmless_name(path)
    if row_by_suffix(path) and not has_harmless_name(path):
        return False
    try:
        source = open_file(path)
        head = source.head(HEAD_BYTES)
        if is_recognised(head):
            return False
        return has_harmless_name(path) or bool(_START.match(head)) or _is_note(source)
    except FileError:
        return has_harmless_name(path)


def _is_note(source: ByteSource) -> bool:
    if source.size > _MAX_NOTE_BYTES or not _NOTE_NAME.fullmatch(os.path.basename(source.name)):
        return False
    data = source.read_whole()
    is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
    text = data.decode("utf-16" if is_utf16 else "utf-8", errors="replace")
    if re.search(r"[\0-\x08\x0e-\x1f]", text) or 8 * text.count("\ufffd") > len(text):
        return False
    text = re.sub(r"\d+(\.\d+){2,}", "version", text)
    numbers, words = re.findall(r"\d+|\b(?i:nan|inf)\b", text), re.findall(r"[^\W\d]{2,}", text)
    has_fraction = re.search(r"\d\.\d|\de-\d", text)
    return not has_fraction and len(numbers) <= min(_MAX_NOTE_NUMBERS, len(words))
