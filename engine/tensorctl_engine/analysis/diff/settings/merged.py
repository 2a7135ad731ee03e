"""What merging an adapter changes in the settings of its base."""

from __future__ import annotations

import json

from tensorctl_engine.formats.checkpoint import Checkpoint
from tensorctl_engine.formats.settings.files import read_object
from tensorctl_engine.formats.settings.tokenizer import is_tokenizer_file, vocabulary_files
from tensorctl_engine.io.sources import StreamedSource

_OF_A_NEW_HEAD = ("architectures", "id2label", "label2id", "problem_type", "pad_token_id")


def as_merging_leaves(base: Checkpoint, adapter: Checkpoint, merged: Checkpoint) -> Checkpoint:
    """`base` with the adapter's tokenizer, and with `merged`'s word on what the tensors decide."""
    files = dict(base.side_files)
    if vocabulary_files(adapter.side_files):
        files = {name: source for name, source in files.items() if not is_tokenizer_file(name)}
        files |= {n: adapter.side_files[n] for n in adapter.side_files if is_tokenizer_file(n)}
    if (config := read_object(files, "config.json")) is not None:
        stated = read_object(merged.side_files, "config.json") or {}
        keys = ["vocab_size"]
        task = (read_object(adapter.side_files, "adapter_config.json") or {}).get("task_type")
        if task in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
            keys += _OF_A_NEW_HEAD
        config |= {key: stated[key] for key in keys if key in stated}
        if not stated:  # a GGUF, whose tokens are held to its embedding
            config.pop("vocab_size", None)
        data = json.dumps(config).encode()
        name = files["config.json"].name
        files["config.json"] = StreamedSource(
            name, len(data), lambda: iter([data]), sequential=True
        )
    return base._replace(side_files=files)
