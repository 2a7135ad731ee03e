import numpy as np
import pytest

from tensorctl_engine.analysis.runs.steps import IncomparableRunsError
from tensorctl_engine.formats.run_facts import Role
from tests.analysis.runs.made_up_runs import TOKENS, Tape, Transformer, compared, parted_at, times

ROW = TOKENS[:1]
KINDS = pytest.mark.parametrize("kind", [{}, {"graph": True}], ids=["modules", "graph"])


def with_cache(faults=(), tokens=ROW, **kind):
    model = Transformer(faults=faults, **kind)(tokens[:, :5])
    return model(tokens[:, 5:6], cached=True)(tokens[:, 6:], cached=True)


def without_cache(tokens=ROW):
    return Transformer()(tokens[:, :5])(tokens[:, :6])(tokens)


@KINDS
@pytest.mark.parametrize("tokens", [ROW, TOKENS], ids=["row", "batch"])
@pytest.mark.parametrize("layer", [None, 0, 3])
def test_a_cache_is_compared_with_the_last_token(kind, tokens, layer):
    cached = with_cache({f"h.{layer}.cache": times(1.1)}, tokens, **kind)
    named = None if layer is None else f"h.{layer}.out#2"
    assert parted_at(cached, without_cache(tokens)) == named
    assert compared(without_cache(tokens), cached).passed == (layer is None)


def test_each_step_of_a_cache_is_found_in_one_whole_call_though_its_token_repeats():
    whole = Transformer()(ROW)
    result = compared(with_cache(), whole)
    assert result.passed
    assert [each.windows[1].positions[1:] for each in result.overlaps] == [(0, 5), (5, 6), (6, 7)]
    assert parted_at(with_cache({"h.2.cache": times(1.1)}), whole) == "h.2.out"


def test_another_token_in_a_later_step_is_where_the_runs_part():
    other = np.where(ROW == 11, 12, ROW)
    assert parted_at(with_cache(tokens=other), without_cache()) == "input.input_ids#2"


def padded(side, faults=(), filler=0, **kind):
    shown = slice(3, None) if side == "left" else slice(4)
    tokens, mask = TOKENS.copy(), np.ones_like(TOKENS)
    tokens[1], mask[1] = filler, 0
    tokens[1, shown], mask[1, shown] = TOKENS[1, :4], 1
    return Transformer(faults=faults, **kind)(tokens, mask)


ALONE = Transformer()(TOKENS[1:, :4], np.ones((1, 4), int))


@KINDS
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_prompt_is_found_in_a_padded_batch(kind, side):
    result = compared(padded(side, **kind), ALONE)
    assert result.passed
    assert result.followed[-1].part(0).slice_text == {"left": "1:2,3:7", "right": "1:2,0:4"}[side]
    assert compared(ALONE, padded(side, **kind)).passed


@KINDS
@pytest.mark.parametrize("layer", [0, 3])
def test_a_layer_that_ignores_the_mask_is_named(kind, layer):
    assert parted_at(padded("left", {f"h.{layer}.mask": None}, **kind), ALONE) == f"h.{layer}.out"


@KINDS
def test_what_the_mask_hides_is_left_out_and_the_rest_is_not(kind):
    def spoil(position):
        def spoiled(values):
            values = values.copy()
            values[1, position] = 7
            return values

        return {"h.1.out": spoiled}

    assert compared(padded("right", spoil(4), **kind), padded("right")).passed
    assert parted_at(padded("right", spoil(3), **kind), padded("right")) == "h.1.out"


def test_a_wrong_projection_in_a_batch_is_not_excused_by_a_right_one_beside_it():
    def attention(rows, factor=1):
        tape, x = Tape(), np.random.default_rng(0).normal(size=(2, 7, 8))
        tape.keep("input", TOKENS[rows], Role.INPUT)
        x = tape.keep("norm", x[rows])
        v = tape.keep("v", np.sin(x) * factor, source=x, made_by="Linear")
        rotated = tape.keep("rotate", np.cos(x), source=x[..., ::-1])
        tape.keep("output", tape.keep("out", v * rotated, source=v + rotated), Role.OUTPUT)
        return tape

    assert parted_at(attention(slice(2), 1.1), attention(slice(1))) == "v"


def test_a_prompt_that_is_not_in_the_batch_gets_no_verdict():
    with pytest.raises(IncomparableRunsError, match="different inputs"):
        compared(padded("left"), Transformer()(TOKENS[1:, :4] + 1, np.ones((1, 4), int)))


def test_a_decoders_slice_is_found_beside_an_encoders_states():
    states = np.random.default_rng(0).normal(size=(1, 9, 32))

    class Decoder(Transformer):
        def __call__(self, *arguments, **options):
            self.tape.keep("input.encoder_outputs", states, Role.INPUT)
            return super().__call__(*arguments, **options)

    assert compared(Decoder()(ROW[:, :6]), Decoder()(ROW)).overlaps[0].sliced
