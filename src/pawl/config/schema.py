"""Every setting, with its default and its meaning. Keys carry TRL's names where TRL has the setting."""

# Pydantic copies mutable defaults.
# ruff: noqa: RUF012
import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from pawl.config.envs import EnvConfig, SingleEnv
from pawl.config.gate import GateConfig
from pawl.config.rewards import RewardConfig
from pawl.config.section import Code, Section, Url, Variable, credential_in, may_be_credential

Auto = Literal["auto"]
Share = Annotated[float, Field(gt=0, le=1)]
RewardScale = Literal["mean", "group", "batch", "none"]
LossType = Literal["dapo", "grpo", "dr_grpo", "gspo", "cispo"]

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}


class ModelConfig(Section):
    name: str
    """A Hub name or a model folder."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    adapter: str | None = None
    """Start from this adapter (an adapter folder, a run folder or a Hub name). Its rank and layers replace `lora`'s."""
    chat_template: str = "auto"
    """`auto` for the adapter's or else the model's own, `none` for raw text, or a Jinja file."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template, such as `{enable_thinking: false}`."""
    device: str = "auto"
    """`auto`, `cuda`, `cuda:N`, `mps` or `cpu`."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` is the fastest that the hardware computes natively. Adapters are always trained in float32."""
    quantize: Literal["4bit", "8bit"] | None = None
    """Hold the frozen base in fewer bits, through `bitsandbytes`."""
    init_kwargs: dict[str, Any] = {}
    """Passed to `from_pretrained`."""

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
            raise ValueError(f"must be auto, cuda, cuda:N, mps or cpu, not {device!r}.")
        return device

    @field_validator("dtype", mode="before")
    @classmethod
    def _short_dtype(cls, dtype: Any) -> Any:
        return _DTYPES.get(str(dtype), dtype)

    @field_validator("chat_template_kwargs", "init_kwargs")
    @classmethod
    def _fit_to_save(cls, kwargs: dict[str, Any]) -> dict[str, Any]:
        try:
            json.dumps(kwargs)
        except TypeError as error:
            raise ValueError(f"is saved with the run, so it must hold only plain values ({error}).") from None
        if credential_in(kwargs, may_be_credential):
            raise ValueError("is saved with the run, so it must not hold a token or key. Set HF_TOKEN instead.")
        # YAML 1.2 reads `no` as text, and as text it would switch `trust_remote_code` on.
        return {name: _SWITCHES.get(str(value).lower(), value) for name, value in kwargs.items()}


class DataConfig(Section):
    train: str | None = None
    """A JSONL, JSON, CSV, TSV, Excel, Parquet or text file, or `hf://owner/name`."""
    eval: str | None = None
    """The held-out rows, in the same forms. Default: a stable part of `train`."""
    subset: str | None = None
    """The configuration of a Hub data set."""
    split: str = "train"
    """The split of a Hub data set in `train`."""
    eval_split: str = "test"
    """The split of a Hub data set in `eval`."""
    revision: str | None = None
    """The branch, tag or commit of a Hub data set."""
    encoding: str | None = None
    """The code page of files of rows that are not UTF-8, such as `cp1250`. Default: found from the text."""
    eval_size: NonNegativeInt | None = None
    """How many rows to hold out. Default: all of `eval`, or 400 and at most half of `train`."""
    watch_size: NonNegativeInt | None = None
    """Further rows kept from training, to score it as it goes. Default: 100 and at most a fifth of the rest."""
    split_by: str | None = None
    """A column. Rows with the same value in it stay on the same side of every split."""
    prompt: str | list[dict[str, str]] | None = None
    """A template over the row, or a list of `{role, content}` templates. Default: the `prompt` column."""
    system: str | None = None
    """A template for the system message."""
    prefill: bool = False
    """A prompt may end in an assistant message, which the model continues. Without this, that is taken for a slip."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            "a".encode(encoding or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"must name an encoding, such as cp1250 or shift_jis, not {encoding!r}.") from None
        return encoding

    @field_validator("prompt")
    @classmethod
    def _whole_messages(cls, prompt: str | list[dict[str, str]] | None) -> str | list[dict[str, str]] | None:
        if isinstance(prompt, list) and {frozenset(message) for message in prompt} != {frozenset(("role", "content"))}:
            raise ValueError("needs a role and a content in each message, and nothing else.")
        return prompt


class LoraConfig(Section):
    r: PositiveInt = 16
    """The rank."""
    alpha: PositiveFloat = 32
    """The update is scaled by `alpha / r`."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapter's input, one mask for layers that share it. Above 0 it costs one more forward pass."""
    target_modules: Literal["all-linear"] | list[str] = "all-linear"
    """Layer names. `all-linear` leaves out the output head, and the routers and experts of a mixture of experts."""


class SamplingConfig(Section):
    num_generations: int = 8
    """Answers per prompt: the size of a group."""
    max_generations: PositiveInt | Auto = "auto"
    """A group in which every answer fails grows to this size. `auto` is up to 64, where that costs little."""
    max_prompt_length: PositiveInt | None = None
    """In tokens. Default: what the model's context leaves beside the answer."""
    long_prompts: Literal["truncate", "drop", "error"] = "error"
    """`error` refuses a longer prompt before training. `truncate` cuts from the left, and `drop` leaves the row out."""
    max_completion_length: PositiveInt | Auto = "auto"
    """In tokens. `auto` is 256, doubled for as long as it cuts off the answers of a pilot sample."""
    min_completion_length: NonNegativeInt = 0
    """An answer cannot end before this many tokens."""
    temperature: float = 1.0
    """Above 0, so that the answers in a group can differ."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Draw from the likeliest tokens that together hold this much probability."""
    top_k: NonNegativeInt = 0
    """Draw from this many of the likeliest tokens; 0 for all."""
    min_p: float = Field(0.0, ge=0, lt=1)
    """Leave out tokens less likely than this share of the likeliest."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, discourages tokens that are already in the prompt or the answer."""
    stop: list[str] = []
    """Strings that end an answer. The string stays in the answer."""
    engine: Literal["builtin", "vllm-server", "vllm-colocate"] = "builtin"
    """What samples the answers."""
    urls: list[Url] = Field([], validate_default=True)
    """For `vllm-server`: the servers. They must see the run folder's parent at the same path."""
    api_key_env: Variable | None = None
    """For `vllm-server`: the environment variable that holds the servers' key."""
    timeout: PositiveFloat = 600
    """For `vllm-server`, and a model at a URL: seconds for one request."""
    retries: NonNegativeInt = 5
    """For the same: further tries, with growing pauses, once no server answers."""
    gpu_memory_utilization: Share | Auto = "auto"
    """For `vllm-colocate`: its share of the device's memory. `auto` is what the job can use of what is free."""
    max_batch_size: PositiveInt | Auto = "auto"
    """Answers decoded at once. A model at a URL is sent 16 requests at once under `auto`."""
    cache_tokens: PositiveInt | Auto = "auto"
    """The most tokens that the key-value cache holds. When it is full, the newest answers wait or are put back."""

    @property
    def completion_limit(self) -> int:
        """Until a pilot has sized it, `auto` is the least that it can come to."""
        limit = self.max_completion_length
        return max(256, self.min_completion_length) if limit == "auto" else limit

    @field_validator("urls", mode="before")
    @classmethod
    def _given_for_servers(cls, urls: Any, info: ValidationInfo) -> Any:
        if info.data.get("engine") == "vllm-server" and not urls:
            raise ValueError('is needed for vllm-server, as in urls: ["http://127.0.0.1:8000"].')
        return [urls] if isinstance(urls, str) else urls

    @field_validator("num_generations")
    @classmethod
    def _enough_to_compare(cls, count: int) -> int:
        if count < 2:
            raise ValueError("must be 2 or more, because GRPO learns by comparing answers to the same prompt.")
        return count

    @field_validator("temperature")
    @classmethod
    def _answers_can_differ(cls, temperature: float) -> float:
        if temperature <= 0:
            raise ValueError("must be above 0, or the answers in a group are all the same and nothing is learnt.")
        return temperature

    @field_validator("min_completion_length")
    @classmethod
    def _within_the_maximum(cls, least: int, info: ValidationInfo) -> int:
        most = info.data.get("max_completion_length", least)
        if most != "auto" and least > most:
            raise ValueError(f"is above max_completion_length ({most}). Lower one or raise the other.")
        return least

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_several(cls, stop: Any) -> Any:
        strings = [] if stop is None else stop if isinstance(stop, list | tuple) else [stop]
        if "" in strings:
            raise ValueError("has an empty string, which would end every answer at once. Remove it.")
        return strings


class OptimizerSettings(Section):
    max_steps: PositiveInt | None = None
    """A step learns from one batch. Overrides `num_train_epochs`."""
    num_train_epochs: PositiveFloat = 1.0
    """Passes over the training rows."""
    learning_rate: PositiveFloat | Auto = "auto"
    """AdamW's peak learning rate. `auto` finds the one at which a step moves the policy by `target_kl`."""
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up."""
    warmup_ratio: float = Field(0.0, ge=0, le=1)
    """The share of steps over which the rate rises."""
    warmup_steps: NonNegativeInt = 0
    """The same as a count. Overrides `warmup_ratio`."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's weight decay."""
    adam_beta1: float | None = Field(None, ge=0, lt=1)
    """AdamW's momentum. Default: 0.9, or 0.5 under `learning_rate: auto`."""
    max_grad_norm: NonNegativeFloat = 1.0
    """The gradient is clipped to this norm; 0 for no clipping."""


class SftConfig(OptimizerSettings):
    learning_rate: PositiveFloat = 2e-4
    """AdamW's peak learning rate."""
    data: str
    """Rows with a prompt and a `completion`, or whole conversations, in any format that `data.train` takes."""
    completion: str | None = None
    """A template for the answer. Default: the `completion` column."""
    rows_per_step: PositiveInt = 16
    """Rows in a batch."""
    max_length: PositiveInt | None = None
    """Rows with more tokens are dropped, and counted. Default: the model's context."""


class TrainConfig(OptimizerSettings):
    target_kl: PositiveFloat = 0.1
    """Under `learning_rate: auto`: a step's KL, in nats an episode. It is up to 4 times this if gradients align."""
    prompts_per_step: PositiveInt = 8
    """Groups in a batch."""
    loss_type: LossType = "dapo"
    """The objective, and how its terms are averaged."""
    epsilon: PositiveFloat = 0.2
    """The ratio is clipped below at `1 - epsilon`."""
    epsilon_high: PositiveFloat | None = None
    """The ratio is clipped above at `1 + epsilon_high`; default `epsilon`. For `cispo`, the cap itself; default 5."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL penalty against the starting policy."""
    scale_rewards: RewardScale = "mean"
    """What divides the advantages. `mean` weights hard prompts up. `group` is plain GRPO's standard deviation."""
    num_iterations: PositiveInt = 1
    """Optimiser passes over each batch."""
    mask_truncated_completions: bool = False
    """Leave answers that reached `max_completion_length` out of the loss."""
    replace_tied_groups: NonNegativeInt = 0
    """How many times a step may draw fresh prompts in place of groups whose rewards all tied."""
    max_tied_steps: NonNegativeInt = 20
    """Stop after this many steps in a row with nothing to learn from; 0 to go on."""
    max_unscored: float = Field(0.5, ge=0, le=1)
    """Stop, with a checkpoint, if more than this share of the last three steps' episodes could not be scored."""
    max_staleness: NonNegativeInt = 0
    """How many steps sampling may run ahead of training."""
    max_inflight: PositiveInt | None = None
    """Groups under way at once. Default: as many as can be trained on before they are too stale."""
    score_centering: bool = False
    """In place of the clip, weight each token by its importance ratio and take out the drift that this causes."""
    max_logprob_gap: PositiveFloat | Auto = "auto"
    """Stop if sampler and trainer differ by more than this a token. `auto` allows for dtype and quantisation."""
    token_budget: PositiveInt | Auto = "auto"
    """Tokens in one packed forward pass. It changes memory, never the result."""
    gradient_checkpointing: bool | Auto = "auto"
    """Recompute activations in the backward pass. `auto` does so for a pack that would not fit otherwise."""
    shard_base: bool = False
    """Under a launcher, give each rank a part of the base (FSDP2). GRPO then needs `sampling.engine: vllm-server`."""
    audit: bool = True
    """Try junk answers on the rewards before the first step, and warn if they pay."""
    callbacks: list[Code] = []
    """Each is `file.py:function`, and gets every step's metrics. One that returns `True` ends training."""
    advantage: Code | None = None
    """`file.py:function`, from a group's rewards to its advantages. It replaces the baseline and `scale_rewards`."""
    loss: Code | None = None
    """`file.py:function`, from named tensors to each token's loss. `loss_type` still says how they are averaged."""
    seed: NonNegativeInt = 0
    """Decides the order of rows, the adapter's starting values and every draw."""

    @property
    def trains_on_ties(self) -> bool:
        """Whether an episode with no advantage may still have a gradient."""
        return bool(self.beta or self.loss)

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _as_a_switch(cls, scale: Any) -> Any:
        return "group" if scale is True else "none" if scale is False else scale

    @field_validator("callbacks", mode="before")
    @classmethod
    def _one_or_several(cls, callbacks: Any) -> Any:
        return [callbacks] if isinstance(callbacks, str) else callbacks or []

    @field_validator("score_centering")
    @classmethod
    def _replaces_a_clip(cls, centers: bool, info: ValidationInfo) -> bool:
        if centers and (loss_type := info.data.get("loss_type")) not in (None, "dapo", "grpo", "dr_grpo"):
            raise ValueError(
                f"replaces the ratio that makes {loss_type} what it is. Use dapo, grpo or dr_grpo with it."
            )
        return centers


class RunConfig(Section):
    name: str | None = None
    """Default: the config file's name."""
    dir: Path | None = None
    """The run folder. Default: `runs/NAME` beside the config file."""
    save_steps: NonNegativeInt = 50
    """Steps between checkpoints; 0 for none."""
    save_total_limit: PositiveInt | None = None
    """Keep only this many of the newest checkpoints."""
    eval_steps: NonNegativeInt | Auto = "auto"
    """Steps between scores on the watch rows; 0 for none. `auto` spends about a tenth of the run, given rows enough."""
    keep_best: bool = True
    """The result is the step that did best on the watch rows, and not the last."""
    patience: NonNegativeInt = 5
    """End training after this many scores on the watch rows with no progress; 0 to go on."""
    stop_on_collapse: bool = True
    """End training early if the watch rows show a large and certain fall."""
    logging_steps: PositiveInt = 1
    """Steps between lines in the terminal. `metrics.jsonl` has every step."""
    log_completions: bool = False
    """Show sample answers in the terminal. `rollouts.jsonl` has them all."""
    merge: bool = True
    """Write the merged model to `model/`."""
    report_to: list[Literal["wandb", "tensorboard"]] = []
    """Trackers that get the metrics and sample answers."""
    push_to_hub: str | None = None
    """`owner/name`. The result goes there, unless the gate refuses it: the merged model, or else the adapter."""
    hub_private: bool = True
    """Push only to a private repository. If false, a new one is public."""

    @field_validator("report_to", mode="before")
    @classmethod
    def _one_or_several(cls, trackers: Any) -> Any:
        return [] if trackers in (None, "none") else [trackers] if isinstance(trackers, str) else trackers


class Config(Section):
    model: ModelConfig
    data: DataConfig = DataConfig()
    env: EnvConfig = SingleEnv()
    rewards: list[RewardConfig] = []
    lora: LoraConfig = LoraConfig()
    sampling: SamplingConfig = SamplingConfig()
    train: TrainConfig = TrainConfig()
    sft: SftConfig | None = None
    gate: GateConfig = GateConfig()
    run: RunConfig = RunConfig()

    def changed(self, **sections: dict[str, Any]) -> "Config":
        """A copy with these values in these sections. They are not checked."""
        return self.model_copy(
            update={name: getattr(self, name).model_copy(update=values) for name, values in sections.items()}
        )

    @property
    def run_dir(self) -> Path:
        assert self.run.dir is not None, "load_config fills it in"
        return self.run.dir

    @property
    def constants(self) -> dict[str, Any]:
        """What every template can use beside the row's columns."""
        return {"max_turns": self.env.max_turns}
