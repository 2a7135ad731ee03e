"""bitsandbytes, MLX, torchao and compressed-tensors, each with a right export and wrong ones."""

import json

import numpy as np
import pytest

from tensorctl_engine.formats import ReadOptions, open_checkpoint
from tests.real import quantizers
from tests.real.quantizers import EXPORTS, TUNED, diff, save_llama

pytestmark = pytest.mark.real
pytest.importorskip("transformers")
LIBRARIES = {quantizers.mlx: "mlx_lm"}


@pytest.fixture(scope="module", params=["bfloat16", "float16"])
def models(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    original = save_llama(folder / "original", request.param)
    return original, save_llama(folder / "tuned", request.param, tuned=True)


def export(name, source, target):
    tool, options, _ = EXPORTS[name]
    pytest.importorskip(LIBRARIES.get(tool, tool.__name__))
    return tool(source, target, **options)


@pytest.mark.parametrize("name", EXPORTS)
def test_a_right_export_passes_and_one_of_a_fine_tune_fails(cli, tmp_path, models, name):
    original, tuned = models
    truths = export(name, original, tmp_path / "right")
    decoded = open_checkpoint("right", ReadOptions(dequantize=True)).tensors
    weights = {saved.name: saved for saved in decoded if saved.encoding}
    assert set(weights) == set(truths)
    for weight, truth in truths.items():
        # The libraries decode in the model's own dtype.
        np.testing.assert_allclose(weights[weight].tensor.numpy(), truth, 0, 2**-6 * truth.max())

    if_static = ["--skip", "calibration"] if name == "ct-fp8" else []
    status, rows, causes = diff(cli, "right", original, *if_static)
    assert (causes, status) == ({}, 0)
    assert (rows[TUNED]["verdict"], rows[TUNED]["encoding"]) == ("quantized", EXPORTS[name][2])

    export(name, tuned, tmp_path / "wrong")
    status, _, causes = diff(cli, "wrong", original)
    assert (set(causes), status) == ({TUNED}, 1)
    assert causes[TUNED]["kind"] == "encoding"


@pytest.mark.parametrize(
    ("name", "key", "changes", "cause"),
    [
        ("bnb-nf4", "quantization_config", {"llm_int8_skip_modules": ["up_proj"]}, "leaves out"),
        ("bnb-nf4", "quantization_config", {"bnb_4bit_quant_type": "fp4"}, "not state the nf4"),
        ("mlx-4", "quantization", {"group_size": 32}, "is not 4-bit affine in groups of 32"),
        (
            "torchao-int8",
            "quantization_config",
            {"modules_to_not_convert": ["q_proj"]},
            "leaves out",
        ),
        ("ct-w4a16", "quantization_config", {"ignore": []}, "targets 'lm_head'"),
    ],
)
def test_a_config_that_does_not_fit_gives_no_pass(cli, tmp_path, models, name, key, changes, cause):
    export(name, models[0], tmp_path / "export")
    config = json.loads((path := tmp_path / "export" / "config.json").read_text())
    config[key] |= changes
    path.write_text(json.dumps(config))
    done = cli("diff", "export", models[0])
    assert (done.code, cause in done.err) == (2, True), done.err
