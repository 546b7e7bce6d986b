"""The model: loading it, rendering messages to tokens, LoRA, shared-prefix attention and merging."""
