import numpy as np
import pytest

from tensorctl_engine.formats.run_facts import Quantizer, Role
from tests.analysis.runs.made_up_runs import Tape, compared


def network(quantized, scales=(), cap=np.inf, on_codes=False, wrong=None):
    """A graph whose activations are uint8, with `scales` times their right scale by layer."""
    random, tape = np.random.default_rng(0), Tape("onnxruntime" if quantized else "torch")
    x = tape.keep("input", random.normal(size=(16, 64)), Role.INPUT)
    for n in range(6):
        product = x @ random.normal(size=(64, 64)) / 5 * (1.5 if n == wrong else 1)
        if not on_codes:
            product = tape.keep(f"{tape.framework}.{n}.fc", product)
        x = np.clip(product, 0, cap)
        if not quantized:
            x = tape.keep(f"{n}.relu", x)
            continue
        # As the tools do, it leaves the ReLU to the range.
        scale = x.max() / 255 * dict(scales).get(n, 1)
        codes = np.clip(np.round(product / scale), 0, 255).astype(np.uint8)
        how = {"made_by": "QGemm"} if on_codes else {"made_by": "QuantizeLinear", "source": product}
        tape.keep(f"codes_{n}", codes, quantizer=Quantizer(scale, 0), **how)
        x = codes * scale
    tape.keep("output", x, Role.OUTPUT)
    return tape


@pytest.mark.parametrize("on_codes", [False, True])
@pytest.mark.parametrize("cap", [np.inf, 1.0])
def test_a_healthy_int8_graph_passes_though_its_range_does_an_activations_work(cap, on_codes):
    assert compared(network(True, cap=cap, on_codes=on_codes), network(False, cap=cap)).passed


@pytest.mark.parametrize("on_codes", [False, True])
@pytest.mark.parametrize("layer", [0, 5])
def test_a_scale_that_clips_is_named_at_its_node(layer, on_codes):
    graph = network(True, {layer: 0.2}, on_codes=on_codes)
    found = compared(graph, network(False)).divergence
    assert (found.kind, found.tensors[0].name) == ("quantizer", f"codes_{layer}")
    assert found.quantizer.reached == pytest.approx(5 * found.quantizer.highest, 0.05)
    assert compared(graph, graph).passed


def test_a_scale_that_is_far_too_coarse_does_not_excuse_its_own_error():
    found = compared(network(True, {2: 80}), network(False)).divergence
    assert (found.kind, found.tensors[0].name) == ("quantizer", "codes_2")


def test_a_quantizers_noise_does_not_hide_another_fault():
    found = compared(network(True, wrong=3), network(False)).divergence
    assert found.tensors[1].name == "torch.3.fc"
