"""What an expert would write with peft: python lora_peer.py MERGED BASE ADAPTER [LAYERS]

With a number of layers, it makes the three folders instead.
"""

import sys

import peft
import torch
import transformers
from safetensors import safe_open

merged, base, adapter, *layers = sys.argv[1:]
if layers:
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=int(layers[0]),
        num_attention_heads=16,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.002)
    model.save_pretrained(adapter)
    model.merge_and_unload().save_pretrained(merged)
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="auto")
    weights = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().state_dict()
    with safe_open(f"{merged}/model.safetensors", "pt") as stored:
        for name, weight in weights.items():
            torch.testing.assert_close(stored.get_tensor(name), weight)
