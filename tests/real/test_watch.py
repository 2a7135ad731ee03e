"""`tensorctl.testing.watch` on public models."""

import math

import pytest

from tensorctl.testing import watch
from tensorctl_engine.core.errors import TensorctlError
from tensorctl_engine.record.watch.watching import watch_block

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.real

# The class that loads each, and the kind of its input.
MODELS = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", "text"),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", "text"),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", "text"),
    "google/flan-t5-small": ("AutoModelForSeq2SeqLM", "text"),
    "distilbert/distilbert-base-uncased": ("AutoModelForMaskedLM", "text"),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", "text"),
    "sentence-transformers/all-mpnet-base-v2": ("AutoModel", "text"),
    "facebook/dinov2-small": ("AutoModel", "image"),
    "microsoft/resnet-50": ("AutoModelForImageClassification", "image"),
    "facebook/wav2vec2-base-960h": ("AutoModelForCTC", "sound"),
}
TEXTS = ["translate English to German: The house is wonderful.", "A short one."]


def loaded(name, texts=TEXTS):
    """The model, and a batch with padding."""
    kind, medium = MODELS[name]
    try:
        model = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name) if medium == "text" else None
    except OSError as error:
        pytest.skip(f"{name} cannot be fetched: {error}")
    torch.manual_seed(0)
    if medium == "image":
        return model, {"pixel_values": torch.randn(2, 3, 56, 56)}
    if medium == "sound":
        model.config.apply_spec_augment = False  # the checkpoint lacks its embedding for that
        labels = torch.tensor([[5, 6, -100], [7, 8, 9]])
        return model, {"input_values": torch.randn(2, 3200), "labels": labels}
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    side = "left" if kind == "AutoModelForCausalLM" else "right"
    batch = dict(tokenizer(texts, padding=True, padding_side=side, return_tensors="pt"))
    if kind != "AutoModel":
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return model, batch


def cast(model, batch, dtype):
    """As loading in that dtype would, which keeps some of T5's weights in float32."""
    kept = model._keep_in_fp32_modules if dtype == torch.float16 else None
    model.to(dtype)
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in (kept or ()):
            module.float()
    return {
        key: each.to(dtype) if each.is_floating_point() else each for key, each in batch.items()
    }


def loss_of(model, batch):
    output = model(**batch)
    return output.loss if "labels" in batch else output[0].float().square().mean()


def infer(model, batch):
    model.eval()
    inputs = {key: each for key, each in batch.items() if key != "labels"}
    with torch.inference_mode():
        if model.can_generate():
            return model.generate(**inputs, max_new_tokens=3, do_sample=True, top_k=5)
        return model(**inputs)[0]


def train(model, batch, autocast=None, scale=None, steps=1):
    """Returns the last loss."""
    optimizer = torch.optim.SGD(model.train().parameters(), 1e-6)
    scaler = torch.amp.GradScaler("cpu", scale or 1, enabled=scale is not None)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return loss.item()


@pytest.mark.parametrize("name", MODELS)
def test_a_healthy_model_gives_no_finding(name):
    model, batch = loaded(name)
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable()
    # Under autocast to float16, Flan-T5's loss really is NaN.
    narrow = torch.bfloat16 if "flan" in name else torch.float16
    with watch_block() as done:
        train(model, batch, autocast=narrow, scale=2.0**40)
    assert (done[0].finding, done[0].skipped_steps) == (None, int(narrow == torch.float16))
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_disable()
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        model.zero_grad()
        batch = cast(model, batch, dtype)
        with watch_block() as done:
            infer(model, batch)
            loss = train(model, batch)
        assert (dtype, done[0].finding) == (dtype, None)
        assert math.isfinite(loss)
        assert done[0].operations > 500


def test_the_overflow_that_t5_small_clamps_in_float16_is_named():
    text = (
        "summarize: Most of the tools in the shed are meant to be shared. By contrast, the Garden "
        "Club Mower is kept for the lawn--it must stay sharp for all its users. You may take the "
        "rake, too. A license is a set of rules. It says what the users of a program are free "
        "to do with it, and what its authors are not."
    )
    model, batch = loaded("google-t5/t5-small", [text] * 8)
    encoder, overflowed = model.encoder.half().train(), []
    encoder.block[5].layer[1].register_forward_hook(
        lambda _, inputs, output: overflowed.append(bool(output.isinf().any()))
    )
    with torch.no_grad(), watch_block() as done:
        while not any(overflowed):  # with dropout, about one batch in ten does
            assert len(overflowed) < 200
            encoder(batch["input_ids"])
    first = done[0].harmless[0]
    assert (done[0].finding, first.link.module) == (None, "block.5.layer.1")
    assert "overflow of float16" in first.why
    assert first.clamp.file.endswith("modeling_t5.py")


def test_the_overflow_that_makes_flan_t5_small_nan_in_float16_is_named():
    model, batch = loaded("google/flan-t5-small")
    too_large = []
    for name, module in model.named_modules():
        module.register_forward_hook(
            lambda _, inputs, output, name=name: (
                too_large.append(name) if torch.is_tensor(output) and output.isinf().any() else None
            )
        )
    with pytest.raises(AssertionError, match="overflow of float16") as raised, watch():
        train(model.half(), batch, steps=20)
    assert any(name in str(raised.value).split("\n")[1].split() for name in too_large)


def test_results_and_random_numbers_are_the_same_bit_for_bit():
    def results():
        model, batch = loaded("distilbert/distilgpt2")
        torch.manual_seed(0)
        train(model, batch, autocast=torch.bfloat16)
        return [infer(model, batch), *(each.grad for each in model.parameters()), torch.rand(3)]

    alone = results()
    with watch():
        watched = results()
    assert all(map(torch.equal, alone, watched))


def test_compiled_code_stays_compiled_and_is_said_to_be_out_of_sight():
    model, batch = loaded("sentence-transformers/all-MiniLM-L6-v2")
    del model.encoder.layer[1:]  # each layer takes seconds to compile
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with pytest.warns(UserWarning, match="torch.compile"), watch():
        train(compiled, batch, steps=2)


def test_a_block_in_which_no_model_runs_is_no_answer():
    with pytest.raises(TensorctlError, match="nothing was watched"), watch():
        torch.ones(3).log()
