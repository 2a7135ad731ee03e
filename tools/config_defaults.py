"""Writes the defaults of common models' configs, as the installed transformers has them.

python tools/config_defaults.py
"""

import dataclasses
import json
from pathlib import Path

import transformers

from tensorctl_engine.formats.settings import config
from tensorctl_engine.io.sources import StreamedSource

MODEL_TYPES = """
albert bart bert bloom camembert clip_text_model clip_vision_model cohere convnext deberta-v2
deepseek_v2 deepseek_v3 dinov2 distilbert electra falcon falcon_mamba gemma gemma2 gemma3_text gpt2
gpt_bigcode gpt_neo gpt_neox gpt_oss gptj granite granitemoe llama mamba marian mistral mixtral
modernbert mpnet mt5 olmo olmo2 olmo3 opt phi phi3 qwen2 qwen2_moe qwen3 qwen3_5_text qwen3_moe
resnet roberta siglip_vision_model smollm3 stablelm starcoder2 swin t5 umt5 vit wav2vec2 whisper
xlm-roberta
""".split()  # noqa: SIM905
TABLE = Path(config.__file__).with_name("defaults.json")


def defaults_of(model_type):
    """Only those that are constants: the others follow from settings that a model may change."""
    made = transformers.AutoConfig.for_model(model_type)
    stated = made.to_dict()
    fields = {
        field.name: field.default
        for field in dataclasses.fields(made)
        if isinstance(field.default, bool | int | float | str | list | tuple)
        or stated.get(field.name, 0) is None
    }
    fields |= {"rope_parameters": stated.get("rope_parameters"), "model_type": model_type}
    data = json.dumps(fields).encode()
    source = StreamedSource(model_type, len(data), lambda: iter([data]), sequential=True)
    settings = config.read_config({"config.json": source})
    for key in ("model_type", "architectures", "problem_type"):
        settings.pop(key, None)
    return settings


def main():
    compact = {"separators": (",", ":"), "sort_keys": True}
    rows = [f'"{name}":{json.dumps(defaults_of(name), **compact)}' for name in MODEL_TYPES]
    TABLE.write_text("{\n" + ",\n".join(rows) + "\n}\n")


if __name__ == "__main__":
    main()
