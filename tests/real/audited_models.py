"""A training step and a generation in three dtypes: ten small models, or the one that is named."""

import sys

import torch
import transformers as hf

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 99, "num_key_value_heads": 1}
PAIRS = {"vocab_size": 99, "d_model": 32, "decoder_start_token_id": 0}
STACKS = {
    f"{side}_{what}": 2 for side in ("encoder", "decoder") for what in ("layers", "attention_heads")
}
MODELS = [
    lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=99, n_embd=32, n_layer=1, n_head=2)),
    lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**TEXT)),
    lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**TEXT, head_dim=16)),
    lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, num_local_experts=4)),
    lambda: hf.MambaForCausalLM(hf.MambaConfig(vocab_size=99, hidden_size=16, num_hidden_layers=1)),
    lambda: hf.T5ForConditionalGeneration(hf.T5Config(**PAIRS, d_ff=48, num_layers=1, d_kv=4)),
    lambda: hf.BartForConditionalGeneration(hf.BartConfig(**PAIRS, **STACKS)),
    lambda: hf.BertModel(hf.BertConfig(**SIZES, vocab_size=99)),
    lambda: hf.ViTModel(hf.ViTConfig(**SIZES, image_size=32)),
    lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])),
]


def exercise(model: torch.nn.Module) -> None:
    if model.main_input_name == "pixel_values":
        batch = {"pixel_values": torch.randn(2, 3, 32, 32).to(model.dtype)}
    else:
        padded = torch.tensor([[1] * 9, [0] * 3 + [1] * 6])
        batch = {"input_ids": torch.randint(3, 99, (2, 9)), "attention_mask": padded}
    model.train()
    if model.can_generate():
        loss = model(**batch, labels=batch["input_ids"]).loss
    else:
        loss = model(**batch)[0].float().square().mean()
    loss.backward()
    torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9).step()
    model.eval()
    with torch.inference_mode():
        model.generate(**batch, max_new_tokens=2) if model.can_generate() else model(**batch)


torch.manual_seed(0)
makers = [lambda: hf.AutoModel.from_pretrained(sys.argv[1])] if sys.argv[1:] else MODELS
for make in makers:
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        exercise(make().to(dtype))
