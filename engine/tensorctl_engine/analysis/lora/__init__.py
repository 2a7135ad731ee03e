"""LoRA adapters: what they say, the model that merging gives, and what a merge did."""
