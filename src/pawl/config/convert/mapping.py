"""A translation: what became of each key, why some have no counterpart, and the commented YAML that results."""

import difflib
import math
import re
import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from pawl.config.messages import sections, unfilled
from pawl.config.raw import Key, RawConfig, dotted, format_yaml
from pawl.config.schema import Config
from pawl.errors import InputError

_SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Carried:
    settings: tuple[str, ...]


@dataclass(frozen=True)
class Left:
    reason: str
    matters: bool = True
    """Whether the run may come out differently for the lack of it."""


class Ledger:
    """Keys are asked for by name: their dotted path, or another that `call` has given them."""

    def __init__(self, source: RawConfig, tool: str) -> None:
        self.source, self.tool = source, tool
        self.defaults: dict[str, Any] = {}
        self.written: dict[str, Any] = {}
        """By `section.key`."""
        self.sources: dict[str, list[Key]] = {}
        """What each written setting was made from. Nothing, for a default."""
        self.fates: dict[Key, Carried | Left] = {}
        self.notes: list[str] = []
        self._names: dict[str, Key] = {}
        self._looked_for: set[Key] = set()

    def call(self, name: str, path: str) -> None:
        """From now on `name` means the key at `path`, if that is set."""
        if self.has(path):
            key = self.key(path)
            self.leave(f"{dotted(key)} overrides it.", name, matters=False)
            self._names[name] = key

    def key(self, name: str) -> Key:
        first, *rest = name.split(".")
        return (*self._names.get(first, (first,)), *(int(part) if part.isdecimal() else part for part in rest))

    def has(self, name: str) -> bool:
        key = self.key(name)
        self._looked_for.add(key)
        return self.source.get(key) is not None

    def get(self, name: str) -> Any:
        return self.source.get(self.key(name)) if self.has(name) else self.defaults.get(name)

    def number(self, name: str) -> float:
        """0 if it has no value. A whole number stays an int."""
        try:
            value = self.get(name) or 0
            number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not math.isfinite(number) or value is True:
            raise self.error(name, "must be a number.")
        return int(number) if number.is_integer() else number

    def is_on(self, name: str) -> bool:
        """The other tools read YAML 1.1, where `yes` and `off` are switches."""
        switch = _SWITCHES.get(str(self.get(name) or False).lower())
        if switch is None:
            raise self.error(name, "must be true or false.")
        return switch

    def text(self, name: str) -> str:
        """As typed, since a revision such as 1e10 is no number."""
        value = self.get(name)
        if isinstance(value, list | dict):
            raise self.error(name, "must be text.")
        return (self.has(name) and self.source.origin(self.key(name)).text) or ("" if value is None else str(value))

    def items(self, name: str) -> list[Any]:
        """A single value stands for a list of one."""
        value = self.get(name)
        return value if isinstance(value, list) else [] if value is None else [value]

    def mapping(self, name: str) -> Mapping[Any, Any]:
        value = self.get(name) or {}
        if not isinstance(value, dict):
            raise self.error(name, "must be a mapping (key: value).")
        return value

    def put(self, setting: str, value: Any, *names: str) -> None:
        """Write `setting`, which was made from the keys that `names` mean."""
        keys = [self.key(name) for name in names if self.has(name)]
        self.written[setting], self.sources[setting] = value, [*self.sources.get(setting, ()), *keys]
        for key in keys:
            earlier = self.fates.get(key)
            self.fates[key] = Carried((*(earlier.settings if isinstance(earlier, Carried) else ()), setting))

    def leave(self, reason: str, *names: str, matters: bool = True) -> None:
        self.fates |= {self.key(name): Left(reason, matters) for name in names if self.has(name)}

    def error(self, name: str, problem: str) -> InputError:
        return InputError(f"{dotted(key := self.key(name))} {problem}", self.source.origin(key).place)

    def meant(self, key: Key) -> str | None:
        """The name that was looked for in vain, if `key` or a section that holds it seems to misspell one."""
        for depth, part in enumerate(map(str, key)):
            is_passed_on = key[:depth][-1:] == ("trainer_kwargs",)  # by Oumi, so it is looked for under TRL's name
            names = self._looked_for_in(() if is_passed_on else key[:depth])
            if is_passed_on or part not in names:
                unset = [name for name in names if self.source.get((*key[:depth], name)) is None]
                alike = [name for name in unset if abs(len(name) - len(part)) <= 2]
                if close := difflib.get_close_matches(part, alike, n=1, cutoff=0.87):
                    return close[0]
        return None

    def _looked_for_in(self, holder: Key) -> set[str]:
        return {str(key[len(holder)]) for key in self._looked_for if key[: len(holder)] == holder and key != holder}

    def leaves(self, key: Key = ()) -> Iterator[Key]:
        """Every key of the file that holds no further keys."""
        value = self.source.get(key)
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict) and (value or not key):
            for part in value:
                yield from self.leaves((*key, part))
        else:
            yield key

    def fate(self, key: Key) -> Carried | Left | None:
        """Its own, or that of the nearest key that holds it."""
        return next((self.fates[key[:end]] for end in range(len(key), 0, -1) if key[:end] in self.fates), None)


# Each reason has the names that it is given for, at any depth. The first that fits wins.
_NOT_NEEDED = {
    "pawl chooses its own kernels.": (
        "attn_implementation *liger* compile torch_compile* tf32 use_remove_padding cache_implementation use_cache "
        "use_transformers_* pad_to_multiple_of *empty*cache_steps gradient_checkpointing_kwargs "
        "activation_checkpointing_kwargs"
    ),
    "pawl packs tokens into passes by train.token_budget, which never changes the result.": (
        "*micro_batch_size* *_max_token_len_per_gpu use_dynamic_bsz per_device_eval_batch_size val_batch_size"
    ),
    "Start several processes with torchrun. For a base that does not fit, see train.shard_base.": (
        "fsdp* deepspeed ds3_* ddp_* *_offload n_gpus_per_node nnodes nccl_* accelerator_config local_rank device_map"
    ),
    "This tunes vLLM. Give it to `vllm serve`, and use sampling.engine: vllm-server.": (
        "tensor_model_parallel_size enforce_eager free_cache_engine enable_chunked_prefill max_num_* vllm_device "
        "vllm_dtype vllm_max_model_len* vllm_tensor_* vllm_enable_* vllm_model_impl vllm_group_port"
    ),
    "pawl reads all rows at the start.": "dataloader_* *_num_workers *_num_proc stream *streaming use_torchdata",
    "pawl always shuffles, by train.seed.": "shuffle shuffle_buffer_size data_seed seed",
    "Rewards always get every column.": "remove_unused_columns",
    "pawl logs every step in full, to metrics.jsonl and rollouts.jsonl.": (
        "log_* logging_* dep_log_level disable_tqdm include_*_metrics num_completions_to_print wandb_log_* "
        "telemetry profiler"
    ),
    "pawl never overwrites a run. Go on with one with --resume.": "overwrite_output_dir *resume_from_*",
    "pawl pushes once, at the end, and only what the gate lets through.": "hub_strategy hub_always_push",
    "Secrets and the environment are not written into a config. Set HF_TOKEN and the like yourself.": (
        "hub_token token env"
    ),
    "Set WANDB_PROJECT and its kin in the environment.": "wandb_* project project_name",
    "The gate scores held-out rows before and after training. For more often, see run.eval_steps.": (
        "do_eval do_train eval_on_start val_before_train"
    ),
    "The adapter is always written, and the merged model if the gate promotes it.": "save_final_model peft_save_mode",
    "The sampling lengths set the limit. Oumi ignores this for GRPO too.": "model_max_length",
}
_LACKING = {
    "pawl's optimiser is AdamW, with beta2 0.999 and epsilon 1e-8.": "optim* adam_* sgd_*",
    "pawl's schedules take no options, and fall to 0.": "lr_scheduler_kwargs min_lr_ratio",
    "pawl samples afresh for each update, and makes one update of the whole batch.": (
        "generation_batch_size steps_per_generation ppo_mini_batch_size"
    ),
    "pawl's KL reference is the starting model, and its penalty is in the loss (train.beta).": (
        "sync_ref_model ref_model_* use_kl_in_reward kl_* use_bias_correction_kl"
    ),
    "pawl's loss has no entropy terms.": "*entropy*",
    "pawl always weights each token by the trainer's probability over the sampler's, capped at 3.": "vllm_importance_*",
    "pawl trains plain LoRA on the decoder's linear layers.": "use_dora use_rslora lora_* freeze_layers",
    "pawl's 4-bit base is NF4, without nested quantisation.": "bnb_* use_bnb_* llm_int8_*",
    "pawl trains on text only.": "image_key processor_* collator_*",
    "pawl uses the model's own tokenizer.": "tokenizer_*",
    "pawl does not run another tool's data set code.": "dataset_kwargs trust_remote_code",
    "pawl trains on all rows. Cut the data, or set train.max_steps.": "sample_count fraction",
    "Bind these in your own reward function.": "reward_function_kwargs",
    "Write this as an environment, under `env`.": "rollout_function multi_turn max_tool_calling_iterations",
    "pawl's trackers are wandb and tensorboard.": "enable_mlflow",
}
_AS_PAWL_DOES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("optim", "optimizer"), ("adamw", "adamw_torch", "adamw_torch_fused")),
    **dict.fromkeys(("use_dora", "use_rslora", "sync_ref_model", "use_kl_in_reward", "enable_mlflow"), (False,)),
    **dict.fromkeys(("entropy_coef", "entropy_coeff", "use_bnb_nested_quant"), (0,)),
    **dict.fromkeys(("shuffle_dataset", "disable_dropout", "use_bias_correction_kl", "top_entropy_quantile"), (1,)),
    "adam_beta2": (0.999,),
    "adam_epsilon": (1e-8,),
    "kl_loss_type": ("low_var_kl", "k3"),
    "lora_task_type": ("CAUSAL_LM",),
    "lora_bias": ("none",),
    "bnb_4bit_quant_type": ("nf4",),
    "multi_objective_aggregation": ("sum_then_normalize",),
}


def why_left(ledger: Ledger, key: Key) -> Left:
    value = ledger.source.get(key)
    if value in (None, {}, []):
        return Left("It is empty.", matters=False)
    if value in _AS_PAWL_DOES.get(key[-1], ()):
        return Left("pawl does this anyway.", matters=False)
    if key[-1] not in _AS_PAWL_DOES and (meant := ledger.meant(key)):
        return Left(f"pawl has no such setting. Did you mean {meant}?")
    for part in reversed(key):
        for reasons in (_NOT_NEEDED, _LACKING):
            for reason, names in reasons.items():
                if any(fnmatchcase(str(part), name) for name in names.split()):
                    return Left(reason, matters=reasons is _LACKING)
    return Left("pawl has no such setting.")


_SECTIONS = (*Config.model_fields, "GRPOConfig", "LoraConfig")


@dataclass(frozen=True)
class Conversion:
    """Each key of the source is in one of `carried`, `lost` and `unneeded`."""

    config: dict[str, Any]
    carried: dict[str, list[str]]
    """With the settings that it went into."""
    lost: dict[str, str]
    """With the reason. The run may come out differently without it."""
    unneeded: dict[str, str]
    """With the reason."""
    to_fill_in: list[str]
    """The settings that are marked for the user to complete."""
    notes: list[str]
    text: str


def nested(ledger: Ledger) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for setting in sorted(ledger.written, key=_position):
        section, _, name = setting.partition(".")
        config[section] = config.get(section, {}) | {name: ledger.written[setting]} if name else ledger.written[setting]
    return config


def _position(setting: str) -> tuple[int, int]:
    """As on the page of settings."""
    section, _, name = setting.partition(".")
    names = sections().get(section, [])
    return _SECTIONS.index(section), names.index(name) if names else 0


def conclude(ledger: Ledger, heading: str, why_left: Callable[[Ledger, Key], Left]) -> Conversion:
    fates = {dotted(key): ledger.fate(key) or why_left(ledger, key) for key in ledger.leaves()}
    carried = {key: list(dict.fromkeys(fate.settings)) for key, fate in fates.items() if isinstance(fate, Carried)}
    left = {key: fate for key, fate in fates.items() if isinstance(fate, Left)}
    lost, unneeded = ({key: f.reason for key, f in left.items() if f.matters == matters} for matters in (True, False))
    lines = [*_comment(heading), *(line for note in ledger.notes for line in _comment(note, "- "))]
    for section, values in (config := nested(ledger)).items():
        if isinstance(values, dict):
            lines += ["", f"{section}:", *(f"  {line}" for name in values for line in _setting(ledger, section, name))]
        else:
            lines += ["", *_setting(ledger, section)]
    for title, reasons in (("Not carried, so the run may differ:", lost), ("Not needed:", unneeded)):
        lines += ["", f"# {title}"] if reasons else []
        for reason in dict.fromkeys(reasons.values()):
            lines += _comment(reason, "- ")
            lines += [f"#     {_one_line(key)}" for key in reasons if reasons[key] == reason]
    to_fill_in = [dotted(key) for key in unfilled(config)]
    return Conversion(config, carried, lost, unneeded, to_fill_in, ledger.notes, "\n".join(lines) + "\n")


def _setting(ledger: Ledger, *path: str) -> list[str]:
    value = ledger.written[setting := ".".join(path)]
    first, *rest = map(_for_yaml_1_1, format_yaml({path[-1]: value}).rstrip("\n").split("\n"))
    default = f"{ledger.tool}'s default"
    sources = ", ".join(dict.fromkeys(map(dotted, ledger.sources[setting])))
    return [f"{first}  # {_one_line(sources) or default}", *rest]


def _for_yaml_1_1(line: str) -> str:
    """PyYAML, which TRL's users read this with, takes 2e-05 for text and `no` for false."""
    line = re.sub(r"^([ \w-]+:? -?\d)(e[+-]\d+)$", r"\1.0\2", line)
    return re.sub(r"^([ \w]+: )(yes|no|on|off)$", r"\1'\2'", line, flags=re.IGNORECASE)


def _comment(text: str, bullet: str = "") -> Iterator[str]:
    for line in textwrap.wrap(_one_line(text), 116, initial_indent=bullet, subsequent_indent=" " * len(bullet)):
        yield f"# {line}"


def _one_line(text: str) -> str:
    """A line break in a key would end its comment."""
    return text if text.isprintable() else ascii(text)
