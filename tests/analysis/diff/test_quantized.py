import gguf
import numpy as np
import pytest

from tensorctl_engine.analysis.diff.compare import compare
from tensorctl_engine.analysis.diff.mismatch_map import mismatch_map
from tensorctl_engine.analysis.diff.quantized import compare_quantized, survey
from tensorctl_engine.analysis.rules.views import rearranged
from tensorctl_engine.core.storage import HostStorage
from tensorctl_engine.core.tensor import share_array
from tensorctl_engine.formats.encodings.ggml import GgmlBlocks
from tensorctl_engine.formats.encodings.storage import decoded_tensor
from tests.formats.encodings.exports import (
    DECODED,
    FOLDER,
    ORIGINALS,
    block_fp8,
    config_of,
    joined,
    opened,
    parts_of,
)
from tests.formats.samples import by_name

WEIGHT, WIDE = ORIGINALS["layer.weight"], ORIGINALS["wide.weight"].astype("float32")
BLOCKS = {
    (tensor.name, weighted): np.array(tensor.data)
    for weighted, file in ((False, "ggml.gguf"), (True, "ggml_weighted.gguf"))
    for tensor in gguf.GGUFReader(FOLDER / file).tensors
}
CODEBOOKS = [key for key in BLOCKS if key[0].startswith(("IQ1", "IQ2", "IQ3"))]
SEARCHED = [(kind, True) for kind in ("Q4_0", "Q4_1", "Q5_0", "Q5_1")]
NEAREST = [key for key in BLOCKS if key not in CODEBOOKS + SEARCHED]
KEEP_SIGNS = [key for key in CODEBOOKS if not key[0].startswith("IQ1")]
KEEP_EVERY_SIGN = [key for key in KEEP_SIGNS if key[0].endswith("_S")]
CALIBRATED = ["awq", "gptq3", "gptq4", "gptq8", "gptqmodel4"]
ROUNDED = [name for name in DECODED if not name.startswith(("awq", "gpt", "bnb_ragged"))]


def ggml(kind, weighted=False, blocks=None):
    blocks = BLOCKS[kind, weighted] if blocks is None else blocks
    shape = gguf.quant_shape_from_byte_shape(blocks.shape, gguf.GGMLQuantizationType[kind])
    return decoded_tensor(GgmlBlocks(kind, HostStorage(blocks.ravel()), shape, weighted))


def q8_0(values):
    return ggml("Q8_0", blocks=gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0))


def mxfp4(values):
    return ggml("MXFP4", blocks=gguf.quantize(values, gguf.GGMLQuantizationType.MXFP4))


def judged(tensor, original, **options):
    return compare(tensor, share_array(original), cast=True, **options)


def map_of(actual, expected):
    return mismatch_map(actual, expected, compare(actual, expected).judge)


def failure(tensor, original):
    result = judged(tensor, original)
    assert (result.verdict, result.tally.mismatches > 0) == ("different", True)
    return f"{result.why.kind}: {result.why.detail}" if result.why else None


@pytest.fixture(params=[1 << 18, 384], ids=["whole", "in blocks"])
def _any_blocks(request, monkeypatch):
    monkeypatch.setattr(survey, "_BLOCK_ELEMENTS", request.param)


@pytest.mark.parametrize("file", ["ggml.gguf", "ggml_weighted.gguf"])
def test_every_block_type_passes_on_either_side(file):
    for saved in by_name(FOLDER / file).values():
        result = judged(saved.tensor, ORIGINALS["wide.weight"])
        truth = np.linalg.norm(saved.tensor.numpy() - WIDE) / np.linalg.norm(WIDE)
        assert (result.verdict, result.tally.rel_l2) == ("quantized", pytest.approx(truth, 1e-5))
        assert compare(share_array(WIDE), saved.tensor).verdict == "quantized"


def test_a_zeroed_column_is_not_said_of_its_whole_blocks():
    original = np.ones((8, 64), "float32")
    original[:, 3] = 0.02
    zeroed = np.where(np.arange(64) == 3, 0, original)
    blocks = gguf.quants.quantize(zeroed, gguf.GGMLQuantizationType.Q8_0)
    why = failure(ggml("Q8_0", False, blocks), original)
    assert why.endswith("columns 0 to 31 of ACTUAL, where 8 of its values are zero")


@pytest.mark.parametrize("key", BLOCKS, ids=str)
def test_a_zeroed_row_or_block_is_found(key):
    size, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[key[0]]]
    blocks = BLOCKS[key].copy()
    blocks[5, nbytes : 2 * nbytes] = 0
    where = f"row 5, columns {size} to {2 * size - 1} of ACTUAL, where it is zero"
    assert failure(ggml(*key, blocks), WIDE).endswith(where)
    blocks[5] = 0
    assert failure(ggml(*key, blocks), WIDE).endswith("but row 5 of ACTUAL, where it is zero")


@pytest.mark.parametrize("key", BLOCKS, ids=str)
def test_a_row_twice_too_large_or_out_of_place_is_found(key):
    halved = WIDE.copy()
    halved[2] /= 2
    assert "row 2" in failure(ggml(*key), halved)
    assert "rows 3 to 4" in failure(ggml(*key), WIDE[[0, 1, 2, 4, 3, 5, 6, 7]])


@pytest.mark.parametrize("factor", [1.03, 1 / 1.03])
@pytest.mark.parametrize(
    "key", [*NEAREST, *SEARCHED, ("IQ3_S", False), ("IQ3_XXS", False)], ids=str
)
def test_three_percent_is_found(key, factor):
    # Repeated, since chance moves the slope of a tensor as small as the sample.
    tensor = ggml(*key, np.tile(BLOCKS[key], (16, 1)))
    why = failure(tensor, np.tile(WIDE, (16, 1)) / factor)
    if key[0] in ("Q8_0", "Q4_0", "Q4_K", "Q6_K", "IQ4_XS", "IQ3_S"):
        slope = factor * np.vdot(ggml(*key).numpy(), WIDE) / np.vdot(WIDE, WIDE)
        assert why.startswith(f"scaled: ACTUAL is about {slope:.3g} times EXPECTED")


@pytest.mark.parametrize("key", [*NEAREST, *SEARCHED, *KEEP_EVERY_SIGN], ids=str)
def test_a_fine_tune_under_the_noise_is_found(key):
    original = np.tile(WIDE, (4, 1))
    tuned = original + np.random.default_rng(0).normal(0, 0.01 * WIDE.std(), original.shape)
    assert failure(ggml(*key, np.tile(BLOCKS[key], (4, 1))), tuned.astype("float32"))


@pytest.mark.parametrize("key", KEEP_SIGNS, ids=str)
def test_a_column_with_the_other_sign_is_found(key):
    negated = WIDE * np.where(np.arange(512) == 9, -1, 1).astype("float32")
    assert "columns 0 to 255" in failure(
        ggml(*key, np.tile(BLOCKS[key], (2, 1))), np.tile(negated, (2, 1))
    )


# Eight rows that are repeated are too few for the narrower limit of IQ2_XXS.
@pytest.mark.parametrize("key", [key for key in KEEP_SIGNS if key[0] != "IQ2_XXS"], ids=str)
def test_a_column_or_a_row_that_keeps_only_its_signs_is_found(key):
    tensor, original = ggml(*key, np.tile(BLOCKS[key], (8, 1))), np.tile(WIDE, (8, 1))
    assert judged(tensor, original).passed
    doubled = original.copy()
    doubled[2] *= 2
    assert "row 2 of ACTUAL" in failure(tensor, doubled)
    # Where the values are at their smallest, the originals are as large as their neighbours.
    values = np.abs(tensor.numpy())
    column = int(values.mean(axis=0).argmin())
    neighbours = values[:, column // 16 * 16 :][:, :16]
    original[:, column] = np.copysign(neighbours.max(axis=1), original[:, column])
    assert f"column {column} of ACTUAL are too small" in failure(tensor, original)


@pytest.mark.parametrize("key", SEARCHED, ids=str)
def test_two_values_out_of_order_are_found(key):
    original = WIDE.copy()
    order = 32 + original[4, 32:64].argsort()
    original[4, order[[8, 24]]] = original[4, order[[24, 8]]]
    assert "row 4, columns 32 to 63" in failure(ggml(*key), original)


@pytest.mark.parametrize("key", [*SEARCHED, *KEEP_SIGNS], ids=str)
def test_order_and_signs_allow_for_an_original_that_was_rounded(key):
    finer = WIDE * np.random.default_rng(0).uniform(1 - 2**-9, 1 + 2**-9, WIDE.shape).astype("f")
    assert judged(ggml(*key), finer).passed


@pytest.mark.parametrize("key", BLOCKS, ids=str)
def test_nothing_vouches_for_iq1_but_its_own_decoding(key):
    assert bool(judged(ggml(*key), WIDE).doubt) == key[0].startswith("IQ1")
    assert not judged(ggml(*key), ggml(*key).numpy()).doubt


@pytest.mark.parametrize("key", BLOCKS, ids=str)
def test_the_verdict_is_the_same_without_distances(key):
    tensor, chance = ggml(*key), np.random.default_rng(0)
    nudged, with_nan = WIDE + chance.normal(0, 3e-4, WIDE.shape).astype("f"), WIDE.copy()
    with_nan[1, 1] = np.nan
    for original in map(share_array, (WIDE, WIDE * 1.03, nudged, with_nan, tensor.numpy())):
        quick, full = (compare_quantized(tensor, original, distances=d) for d in (False, True))
        assert (quick.verdict, quick.why, quick.doubt) == (full.verdict, full.why, full.doubt)


def test_one_wrong_code_is_found():
    blocks = BLOCKS["Q4_K", False].copy()
    blocks[6, 16 + 7] ^= 1
    result = judged(ggml("Q4_K", blocks=blocks), WIDE)
    assert (result.tally.mismatches, result.tally.first_at) == (1, (6, 7))


def test_a_zeroed_sub_block_is_found_where_a_block_may_be_given_up():
    blocks = BLOCKS["Q6_K", True].copy()
    blocks[1, 192 + 3] = 0
    assert "row 1, columns 0 to 255" in failure(ggml("Q6_K", True, blocks), WIDE)


def test_a_scale_so_large_that_every_code_is_zero_explains_nothing():
    blocks = BLOCKS["Q8_0", False].copy()
    blocks[3, :34] = 0
    blocks[3, :2] = np.float16([100]).view("uint8")
    assert "row 3, columns 0 to 31" in failure(ggml("Q8_0", blocks=blocks), WIDE)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "IQ3_S"])
@pytest.mark.parametrize("special", [np.nan, np.inf, 1e30])
def test_values_out_of_all_range_fail(kind, special):
    original = WIDE.copy()
    original[1, 2] = special
    assert not judged(ggml(kind), original).passed
    blocks = BLOCKS[kind, False].copy()
    blocks[4, :2] = np.float16([min(special, 6e4) if np.isfinite(special) else special]).view("u1")
    result = judged(ggml(kind, blocks=blocks), WIDE)
    assert (result.passed, result.finite) == (False, np.isfinite(special))


@pytest.mark.parametrize("size", [0, 1e-12, 1e-6, 1e-4, 1e3])
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4", "TQ2_0"])
def test_scales_that_underflow_are_explained(kind, size):
    original = WIDE * np.float32(size)
    blocks = gguf.quantize(original, gguf.GGMLQuantizationType[kind])
    assert judged(ggml(kind, blocks=blocks), original).passed


@pytest.mark.parametrize("by_way_of", ["float16", "bfloat16"])
def test_a_float32_model_may_have_been_rounded_first(by_way_of):
    original = np.random.default_rng(0).normal(0, 0.02, (64, 256)).astype("float32")
    tensor = q8_0(original.astype(by_way_of).astype("float32"))
    assert judged(tensor, original).verdict == "quantized"
    assert not judged(tensor, original * 1.01).passed


def test_a_tensor_against_its_own_decoding():
    for kind in ("Q8_0", "Q4_1", "Q4_K", "IQ3_S"):
        values = ggml(kind).numpy()
        assert compare(ggml(kind), ggml(kind)).verdict == "identical"
        assert judged(ggml(kind), values).verdict == "identical"
        assert judged(ggml(kind), values.astype("bfloat16")).verdict == "quantized"
        # Under four bits this is less than half a step, but no rounding leans so.
        assert failure(ggml(kind), values / 1.02).startswith("scaled: ACTUAL is about 1.02 ")
    for export, saved in DECODED.items():
        assert compare(opened(export).tensor, saved.tensor, cast=True).passed


def test_of_two_quantised_sides_the_finer_must_be_the_original():
    fine = ggml("Q8_0")
    coarse = ggml("Q4_0", blocks=gguf.quantize(fine.numpy(), gguf.GGMLQuantizationType.Q4_0))
    assert compare(coarse, fine).verdict == compare(fine, coarse).verdict == "quantized"
    nudged = BLOCKS["Q4_K", False].copy()
    nudged[:, 0] ^= 1  # the lowest bit of a scale
    assert not compare(ggml("Q4_K", blocks=nudged), ggml("Q4_K")).passed
    result = compare(ggml("Q4_K"), ggml("Q5_K"))
    assert result.why.detail.startswith("both sides are quantised")
    assert compare(ggml("Q4_K"), ggml("Q5_K"), max_rel_l2=0.1).verdict == "close"


@pytest.mark.usefixtures("_any_blocks")
@pytest.mark.parametrize("kind", ["Q4_K", "Q8_0", "IQ3_S"])
@pytest.mark.parametrize("key", [np.s_[2:5], np.s_[:, 100:300], np.s_[::-2, 7::3], np.s_[3, 200:]])
def test_a_slice_is_judged_by_what_is_in_it(kind, key):
    assert judged(ggml(kind)[key], WIDE[key]).verdict == "quantized"
    wrong = WIDE[key].copy()
    wrong[..., -20] += 1
    assert not judged(ggml(kind)[key], wrong).passed


@pytest.mark.usefixtures("_any_blocks")
@pytest.mark.parametrize(
    "pattern", ["r c -> c r", "(h two d) c -> (h d two) c", "r (a c) -> (c a) r"]
)
def test_a_rearranged_side_is_judged_in_its_own_blocks(pattern):
    sizes = [(name, 2) for name in ("h", "two", "a") if name in pattern]
    original = rearranged(share_array(WIDE), pattern, sizes).numpy()
    view = rearranged(ggml("Q4_K"), pattern, sizes)
    assert compare(share_array(original), view).verdict == "quantized"
    original[1, 5] += 0.02
    found = compare(share_array(original), view).tally
    assert (found.mismatches, found.first_at, found.worst[0].at) == (1, (1, 5), (1, 5))
    down, across, shares = map_of(share_array(original), view)
    assert np.argwhere(shares).tolist() == [[1 // down, 5 // across]]


def test_an_order_is_named_through_the_noise():
    original = np.random.default_rng(0).normal(size=(64, 64)).astype("float32")
    assert failure(q8_0(original.T.copy()), original).startswith("transposed")
    assert failure(q8_0(original[::-1].copy()), original).startswith("permuted")
    assert judged(ggml("Q4_K"), WIDE.T).why.kind == "transposed"


@pytest.mark.usefixtures("_any_blocks")
@pytest.mark.parametrize("export", ROUNDED)
def test_exports_pass_and_fail_when_three_percent_too_large(export):
    tensor = opened(export).tensor
    assert judged(tensor, WEIGHT).verdict == "quantized"
    assert judged(tensor[3:9, 10:20], WEIGHT[3:9, 10:20]).verdict == "quantized"
    assert not judged(tensor, WEIGHT.astype("float32") / 1.03).passed


@pytest.mark.parametrize(
    ("export", "scales", "where"),
    [
        ("int4", "weight_scale", "row 1, columns 32 to 63"),
        ("int4_asymmetric", "weight_scale", "row 1, columns 32 to 63"),
        ("fp8_ragged", "weight_scale", "rows 24 to 31, columns 24 to 47"),
        ("block_fp8", "weight_scale_inv", "rows 16 to 31, columns 16 to 31"),
    ],
)
def test_one_doubled_scale_is_found(tmp_path, export, scales, where):
    parts = parts_of(export)
    parts[scales][1, 1] *= 2
    why = failure(joined(parts, tmp_path, config_of(export)).tensor, WEIGHT)
    assert why.startswith("confined")
    assert f"{where} of ACTUAL, where it is 2" in why


@pytest.mark.usefixtures("_any_blocks")
@pytest.mark.parametrize("groups", [(1, 1), (32, 1), (32, 2), (2, 4)])
@pytest.mark.parametrize("factor", [1, 2, 1000])
def test_rounding_well_under_too_large_a_scale_fails(tmp_path, groups, factor):
    weight = WEIGHT.astype("float32").reshape(groups[0], 32 // groups[0], groups[1], -1)
    scales = abs(weight).max(axis=(1, 3), keepdims=True) / 127
    scales[-1, 0, -1] *= factor
    codes = (weight / scales).round().astype("int8").reshape(32, 64)
    tensor = joined({"weight": codes, "weight_scale": scales.reshape(groups)}, tmp_path).tensor
    assert judged(tensor, WEIGHT).passed == judged(tensor[-2:, -9:], WEIGHT[-2:, -9:]).passed
    assert judged(tensor, WEIGHT).passed == (factor == 1)


def test_clipping_is_explained_only_where_the_config_says_that_scales_were_searched(tmp_path):
    scales = abs(WEIGHT.astype("float32")).max(axis=1, keepdims=True) / 127 * 0.85
    parts = {"weight": (WEIGHT / scales).round().clip(-128, 127).astype("int8")}
    parts["weight_scale"], config = scales, config_of("int8_row")
    assert failure(joined(parts, tmp_path, config).tensor, WEIGHT)
    config["config_groups"]["group_0"]["weights"]["observer"] = "mse"
    assert judged(joined(parts, tmp_path, config).tensor, WEIGHT).verdict == "quantized"


def test_a_nan_matches_only_a_nan(tmp_path):
    weight = WEIGHT.astype("float32")
    parts, _ = block_fp8(weight, 16)
    parts["weight"][2, 3] = np.nan
    assert failure(joined(parts, tmp_path).tensor, weight).startswith("nonfinite")
    weight[2, 3] = np.nan
    result = judged(joined(parts, tmp_path).tensor, weight)
    assert (result.verdict, result.finite) == ("quantized", False)


@pytest.mark.parametrize("export", CALIBRATED)
def test_calibrated_methods_ask_for_a_limit(export):
    assert "is calibrated, so no step bounds its error; give `max_rel_l2`" in failure(
        opened(export).tensor, WEIGHT
    )
    assert judged(opened(export).tensor, WEIGHT, max_rel_l2=0.25).verdict == "close"


def test_a_recipe_tells_that_an_export_was_calibrated(tmp_path):
    (tmp_path / "recipe.yaml").write_text("stage:\n  modifiers:\n    GPTQModifier: {}\n")
    assert "is calibrated" in failure(
        joined(parts_of("int4"), tmp_path, config_of("int4")).tensor, WEIGHT
    )


def int8_rows(weight, scales):
    """The codes come from exact scales, which are rounded only to be stored."""
    exact = abs(weight).max(axis=1, keepdims=True) / 127
    return {"weight": np.rint(weight / exact).astype("int8"), "weight_scale": exact.astype(scales)}


def test_a_float16_scale_may_be_subnormal(tmp_path):
    weight = np.random.default_rng(0).standard_normal((16, 256), "float32") * 0.02
    weight *= np.logspace(0, -6, 16, dtype="float32")[:, np.newaxis]
    assert judged(joined(int8_rows(weight, "float16"), tmp_path).tensor, weight).passed
    parts = int8_rows(weight, "float16")
    parts["weight_scale"][5] *= 1.1
    assert "row 5 of ACTUAL" in failure(joined(parts, tmp_path).tensor, weight)


@pytest.mark.parametrize(("size", "passes"), [(1e-5, True), (1e-2, False)])
def test_a_stand_in_for_a_scale_suits_only_values_whose_scale_underflowed(tmp_path, size, passes):
    weight = WEIGHT.astype("float32")
    weight[5] *= size
    scales = (abs(weight).max(axis=1, keepdims=True) / 448).astype("float16")
    scales[5] = 2**-7
    parts = {"weight": (weight / scales).astype("float8_e4m3fn"), "weight_scale": scales}
    assert judged(joined(parts, tmp_path).tensor, weight).passed == passes


def test_an_overall_scale_under_which_every_scale_underflows_fails(tmp_path):
    parts = {name: np.zeros_like(part) for name, part in parts_of("nvfp4").items()}
    parts["weight_global_scale"] += 1e-3
    assert failure(joined(parts, tmp_path).tensor, WEIGHT)


def test_one_clipped_outlier_is_no_factor_on_the_whole():
    weight = np.random.default_rng(0).standard_normal((32, 256), "float32") * 0.02
    weight[3, 7] = 40
    assert judged(mxfp4(weight), weight).verdict == "quantized"
    assert failure(mxfp4(weight * 1.03), weight)


SIGNS = {
    "constant": np.ones((4, 128)),
    "ternary": np.random.default_rng(0).integers(-1, 2, (4, 128)),
}
MAGNITUDES = [*np.linspace(0.25, 0.5, 17), 0.4999, 3e-9]


@pytest.mark.parametrize("signs", SIGNS)
def test_one_magnitude_passes_in_mxfp4_only_as_its_nearest_level(signs):
    for magnitude in MAGNITUDES:
        original = (SIGNS[signs] * magnitude).astype("float32")
        right = mxfp4(original)
        assert judged(right, original).passed
        for factor in (0.5, 0.7, 0.8, 0.97, 1.03, 1.2, 1.4, 2):
            tensor = mxfp4(original * np.float32(factor))
            errors = (abs(each.numpy() - original).max() for each in (tensor, right))
            if next(errors) > 1.01 * next(errors):
                assert not judged(tensor, original).passed


@pytest.mark.parametrize("magnitude", [0.64, 0.82])
def test_one_magnitude_fails_in_mxfp4_under_too_large_a_scale(magnitude):
    codes = np.full((4, 4, 17), 0x11 * round(2 * magnitude), "uint8")  # levels 0.5 and 1
    codes[..., 0] = 127
    tensor = ggml("MXFP4", blocks=codes.reshape(4, -1))
    assert failure(tensor, np.full((4, 128), magnitude, "float32")).startswith("scaled")


def test_a_factor_on_decoded_mxfp4_is_no_rounding():
    assert failure(ggml("MXFP4"), ggml("MXFP4").numpy() * 1.03).startswith("scaled")


@pytest.mark.parametrize("signs", SIGNS)
def test_one_magnitude_passes_in_mxfp8(tmp_path, signs):
    for magnitude in MAGNITUDES:
        original = (SIGNS[signs] * magnitude).astype("float32")
        exponent = int(np.floor(np.log2(magnitude))) - 8
        codes = (original / 2.0**exponent).clip(-448, 448).astype("float8_e4m3fn")
        parts = {"weight": codes, "weight_scale": np.full((4, 4), exponent + 127, "uint8")}
        assert judged(joined(parts, tmp_path).tensor, original).passed


def test_the_map_shows_a_fault_that_lies_in_the_whole():
    levels = np.random.default_rng(0).integers(-7, 8, (16, 64)).astype("float32")
    levels[:, ::32] = -8
    blocks = gguf.quantize(levels * 1.03, gguf.GGMLQuantizationType.Q4_0)
    shares = map_of(ggml("Q4_0", blocks=blocks), share_array(levels)).shares
    assert np.array_equal(shares, levels != 0)
