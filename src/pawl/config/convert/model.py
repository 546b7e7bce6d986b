"""From keys under TRL's names to `model` and `lora`."""

import re

from pawl.config.convert.ledger import Ledger
from pawl.config.credentials import may_be_credential
from pawl.config.hints import to_fill_in

_DTYPES = {
    **dict.fromkeys(("float32", "f32", "fp32", "float"), "float32"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "f16", "fp16", "half"), "float16"),
}
_OWN_NAMES = {"torch_dtype": "dtype", "dtype": "dtype", "revision": "model_revision"}
_OWN_NAMES |= {name: name for name in ("trust_remote_code", "load_in_4bit", "load_in_8bit")}
_NOT_PASSED_ON = re.compile("attn_implementation|device_map|use_cache|disable_dropout|quantization_config")


def carry_model(ledger: Ledger, kwargs: tuple[str, ...] = ("model_init_kwargs",)) -> None:
    """`kwargs` name the mappings that the source hands to `from_pretrained`."""
    name = ledger.text("model_name_or_path") or to_fill_in("a Hub name or a model folder")
    ledger.put("model.name", name, "model_name_or_path")
    passed = {}
    for holder in kwargs:
        for option, value in ledger.mapping(holder).items():
            if option in _OWN_NAMES:
                ledger.call(_OWN_NAMES[option], f"{holder}.{option}")
            elif may_be_credential(str(option)):
                ledger.leave("Secrets are not written into a config. Set HF_TOKEN.", f"{holder}.{option}")
            elif not _NOT_PASSED_ON.fullmatch(str(option)):
                passed[option] = value
                ledger.put("model.init_kwargs", passed, f"{holder}.{option}")
    if ledger.has("trust_remote_code"):
        trust = {"trust_remote_code": ledger.is_on("trust_remote_code")}
        ledger.put("model.init_kwargs", passed | trust, "trust_remote_code")
    if ledger.has("model_revision"):
        ledger.put("model.revision", ledger.text("model_revision"), "model_revision")
    if ledger.has("chat_template_kwargs"):
        ledger.put("model.chat_template_kwargs", ledger.mapping("chat_template_kwargs"), "chat_template_kwargs")
    for bits in ("4bit", "8bit"):
        if ledger.is_on(name := f"load_in_{bits}"):
            ledger.put("model.quantize", bits, name)
        else:
            ledger.leave("It is off.", name, matters=False)
    _dtype(ledger)
    _lora(ledger)


def _dtype(ledger: Ledger) -> None:
    """There the weights have one type and the arithmetic may have another. Here the frozen base has one for both."""
    names = ("dtype", "bf16", "fp16")
    stored = _DTYPES.get(written := ledger.text("dtype").removeprefix("torch."))
    mixed = "bfloat16" if ledger.is_on("bf16") else "float16" if ledger.is_on("fp16") else None
    if any(map(ledger.has, names)):
        unmixed = "float32" if ledger.has("bf16") and not written else "auto"
        ledger.put("model.dtype", mixed or stored or unmixed, *names)
    if not stored and written not in ("", "auto"):
        ledger.leave("pawl computes in float32, bfloat16 or float16.", "dtype")


def _lora(ledger: Ledger) -> None:
    names = ("lora_r", "lora_alpha", "lora_dropout")
    if not ledger.is_on("use_peft"):
        ledger.leave("pawl always trains a LoRA adapter.", "use_peft")
        ledger.leave("use_peft is off.", *names, "lora_target_modules", matters=False)
        ledger.notes.append(
            "The source trains every weight, and pawl trains a LoRA adapter, with its default `lora`. "
            "An adapter usually wants a learning rate about ten times as high."
        )
        return
    ledger.put("lora.r", ledger.number("lora_r"), "use_peft")
    for name in names:
        ledger.put(name.replace("_", ".", 1), ledger.number(name), name)
    targets = ledger.items("lora_target_modules")
    if targets == ["all-linear"]:
        ledger.put("lora.target_modules", "all-linear", "lora_target_modules")
    elif not targets:
        ledger.put("lora.target_modules", ["q_proj", "v_proj"])
        ledger.notes.append(
            "lora.target_modules is PEFT's default for Llama, Qwen and their kin. Most choose all-linear."
        )
    elif all(isinstance(target, str) and re.fullmatch(r"[\w.]+", target) for target in targets):
        ledger.put("lora.target_modules", targets, "lora_target_modules")
    else:
        ledger.leave("pawl takes layer names, and no patterns. All linear layers stand in.", "lora_target_modules")
