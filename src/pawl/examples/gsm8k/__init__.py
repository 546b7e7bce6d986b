"""Maths word problems from GSM8K (Cobbe et al., 2021), which the config reads from the Hub."""

ON_A_LAPTOP = (
    "model.name=Qwen/Qwen3-0.6B",
    "model.chat_template_kwargs.enable_thinking=false",
    "sampling.max_completion_length=256",
    "train.prompts_per_step=2",
    "train.max_steps=20",
    "data.eval_size=50",
    "run.name=laptop",
)


def data() -> dict[str, list[dict[str, str]]]:
    return {}
