"""pawl: fast GRPO + LoRA fine-tuning."""
