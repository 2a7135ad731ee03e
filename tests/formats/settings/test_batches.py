import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorctl_engine.formats.settings import batches

# Those that could be taken for JSON's own.
TEXTS = st.lists(st.sampled_from([*',[]{}":\\ é\n', '"vocab": {', '"merges": [']), max_size=9)
TEXTS = TEXTS.map("".join)
MODELS = st.fixed_dictionaries(
    {
        "vocab": st.dictionaries(TEXTS, st.integers(0, 99), max_size=8),
        "unk_token": TEXTS,
        "merges": st.lists(TEXTS | st.lists(TEXTS, min_size=2, max_size=2), max_size=8),
    }
)


def parsed(data, batch_bytes):
    vocab, merges = {}, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "_BATCH_BYTES", batch_bytes)
        takers = {"vocab": vocab.update, "merges": merges.extend}
        fields = batches.parse_with_takers(data, "model", takers)
    return fields | {"model": fields["model"] | {"vocab": vocab, "merges": merges}}


@given(
    MODELS,
    TEXTS,
    st.sampled_from([None, 2]),
    st.integers(0, 40),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_the_batches_add_up_to_what_json_reads(model, text, indent, batch_bytes, encoding):
    fields = {"before": text, "model": model, "after": text}
    data = json.dumps(fields, indent=indent, ensure_ascii=False).encode(encoding)
    assert parsed(data, batch_bytes) == fields


def test_a_file_that_is_cut_anywhere_is_refused():
    data = json.dumps(
        {"model": {"vocab": {"a": 0, ",": 1}, "merges": [["a", ","], "b c"]}}
    ).encode()
    for length in range(len(data)):
        with pytest.raises(json.JSONDecodeError):
            parsed(data[:length], 3)
