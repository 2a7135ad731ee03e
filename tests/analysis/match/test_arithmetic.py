import ml_dtypes
import numpy as np
import pytest

from tensorctl_engine.analysis.rules.operations import Add, Multiply
from tests.analysis.match.outcomes import clean_rules, matched, swap
from tests.analysis.ports import as_in_paddle, failures, llama, normal, renamed


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("part", "operation"),
    [
        ("norm", Add(1.0)),
        ("norm", Add(-1.0)),
        ("embed", Multiply(4.0)),
        ("embed", Multiply(32**0.5)),
        ("q_proj", Multiply(8**-0.5)),
        ("up_proj", Multiply(1.25)),
        ("down_proj", Multiply(-1.0)),
    ],
    ids=str,
)
def test_a_constant_is_written_as_a_rule_but_is_an_exception(part, operation, dtype):
    model = llama(2, words=600)
    apply = np.add if isinstance(operation, Add) else np.multiply
    changed = {k: apply(w, np.float32(operation.constant)) for k, w in model.items() if part in k}
    port = {name: w.astype(dtype) for name, w in as_in_paddle(model | changed).items()}
    found, exceptions, failing = matched(port, model)
    assert (set(exceptions), failures(found.diff), failing) == (set(as_in_paddle(changed)), {}, {})
    [written] = {rule.operation for rule in found.rules.rules} - {None}
    assert (type(written), written.constant) == (type(operation), pytest.approx(operation.constant))


def test_a_constant_is_found_in_a_slice_and_from_the_other_side():
    fused = normal(24, 8)
    parts = {"q": fused[:8] * np.float32(0.125), "k": fused[8:16], "v": fused[16:]}
    for sides in ((parts, {"qkv": fused}), ({"qkv": fused}, parts)):
        _, exceptions, failing = matched(*sides)
        assert (len(exceptions), failing) == (1, {})


def test_a_layer_that_lacks_the_constant_of_the_others_fails_under_the_rules():
    model = llama(4)
    port = {name: w + 1 if "input_layernorm" in name else w for name, w in model.items()}
    name = "model.layers.2.input_layernorm.weight"
    assert matched(port | {name: model[name]}, model)[2] == {name: "different"}


def test_a_noisy_tensor_gets_no_constant():
    found, exceptions, _ = matched(
        {"w": 2 * normal(40, 8) + 0.1 * normal(40, 8, seed=1)}, {"w": normal(40, 8)}
    )
    assert (failures(found.diff), exceptions) == ({"w": "different"}, {})


@pytest.mark.parametrize("trained", [False, True])
def test_minus_the_exponential_is_found_in_either_direction(trained):
    model = {f"l.{n}.mixer.D": normal(8, seed=n) for n in range(3)}
    model |= {f"l.{n}.mixer.A_log": normal(8, 4, seed=n * trained) for n in range(3)}
    port = {name: -np.exp(w) if "A_log" in name else w for name, w in model.items()}
    port = renamed(port, {"l.": "blk.", "mixer.A_log": "ssm_a", "mixer.D": "ssm_d"})
    assert "blk.{n}.ssm_a = l.{n}.mixer.A_log -exp" in clean_rules(port, model)
    clean_rules(model, port)
    if trained:
        forgotten = port | {"blk.1.ssm_a": model["l.1.mixer.A_log"]}
        assert matched(forgotten, model)[2] == {"blk.1.ssm_a": "different"}


def resnet(*, trained=True, conv_bias=False):
    model = {}
    for n, (block, at) in enumerate((block, at) for block in range(3) for at in (1, 2)):
        conv, norm = f"blocks.{block}.conv{at}", f"blocks.{block}.bn{at}"
        scale, bias, mean, variance, own_bias = normal(5, 8, seed=n) * trained
        model |= {f"{conv}.weight": normal(8, 8, 3, 3, seed=n)}
        model |= {f"{conv}.bias": own_bias} if conv_bias else {}
        model |= {f"{norm}.weight": 1 + scale / 3, f"{norm}.bias": bias}
        model |= {f"{norm}.running_mean": mean, f"{norm}.running_var": np.exp(variance)}
        model[f"{norm}.num_batches_tracked"] = np.array(7)
    return model


def fold(model, epsilon=1e-5):
    port = {}
    for conv in (name[:-7] for name in model if "conv" in name and name.endswith("weight")):
        norm = {
            word: model[f"{conv.replace('conv', 'bn')}.{word}"].astype("f8")
            for word in ("weight", "bias", "running_mean", "running_var")
        }
        factor = norm["weight"] / np.sqrt(norm["running_var"] + epsilon)
        centred = model.get(f"{conv}.bias", 0) - norm["running_mean"]
        port[f"{conv}.weight"] = (model[f"{conv}.weight"].T * factor).T.astype("f4")
        port[f"{conv}.bias"] = (norm["bias"] + centred * factor).astype("f4")
    return port


def counted(port):
    return {f"onnx::Conv_{100 + at}": array for at, array in enumerate(port.values())}


@pytest.mark.parametrize("conv_bias", [False, True])
@pytest.mark.parametrize("trained", [False, True])
def test_folded_batch_norms_take_one_rule_for_each_kind(trained, conv_bias):
    model = resnet(trained=trained, conv_bias=conv_bias)
    port = {name: w.transpose(2, 3, 1, 0) if w.ndim > 1 else w for name, w in fold(model).items()}
    assert len(clean_rules(port, model)) == 4
    clean_rules(model, port)


def test_folded_batch_norms_are_found_under_serial_names_and_kept_in_order():
    model = resnet()
    port = counted(fold(model))
    clean_rules(port, model)
    for first, second in (("_100", "_102"), ("_101", "_103"), ("_101", "_105")):
        assert not matched(swap(port, first, second), model)[0].passed


def test_an_unusual_epsilon_is_written_but_is_an_exception():
    _, exceptions, failing = matched(fold(resnet(), epsilon=1e-3), resnet())
    assert (len(exceptions), failing) == (6, {})
    assert "epsilon of 0.001" in exceptions["blocks.0.conv1.weight"]


@pytest.mark.parametrize("naming", [dict, counted])
@pytest.mark.parametrize(
    "fault",
    [
        lambda model: fold(swap(model, "1.bn1", "1.bn2")),
        lambda model: fold(swap(model, "bn1", "bn2")),
        lambda model: fold(model | {"blocks.1.bn1.running_mean": np.zeros(8, "f4")}),
        lambda model: fold(model) | {"blocks.1.conv1.weight": model["blocks.1.conv1.weight"]},
        lambda model: fold(model) | {k: w for k, w in model.items() if "1.bn1" in k},
    ],
    ids=["another norm", "in every block", "no mean", "only the bias", "the norm kept too"],
)
def test_a_wrong_fold_fails(fault, naming):
    assert not matched(naming(fault(resnet())), resnet())[0].passed


def test_an_untrained_norm_is_not_folded_into_a_layer_that_has_none():
    head = {"head.weight": normal(8, 8, seed=77), "head.bias": normal(8, seed=78)}
    model = resnet(trained=False)
    clean_rules(head | fold(model), head | model)
