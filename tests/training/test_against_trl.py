"""TRL is the oracle: on the same batch, its trainer and our learner must give the same loss and gradient."""

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pawl.advantages import with_advantages
from pawl.config.load import load_config
from pawl.config.schema import ModelConfig
from pawl.model.lora import BASE, save_adapter, tensors
from pawl.model.policy import Policy
from pawl.training.packing import Example
from pawl.training.step import Learner
from pawl.types import Episode, Group
from tests import tiny

trl = pytest.importorskip("trl")

TEMPERATURE, LENGTH, GROUP = 0.8, 12, 4
IN_TRL = {"gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence"}}


def trl_trainer(folder, adapter, rewards, **settings):
    from datasets import Dataset
    from peft import PeftModel

    save_adapter(adapter, folder, tiny.model(), ModelConfig(name="tiny"))
    model = tiny.model(attention_dropout=0.0)
    model.generation_config.eos_token_id = list(range(1, tiny.VOCABULARY, 8))  # for uneven lengths
    arguments = trl.GRPOConfig(
        str(folder),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=len(rewards),
        num_generations=GROUP,
        max_completion_length=LENGTH,
        temperature=TEMPERATURE,
        report_to="none",
        **settings,
    )
    policy = PeftModel.from_pretrained(model, folder, is_trainable=True)
    dataset = Dataset.from_list([{"prompt": "unused"}] * 3)
    trainer = trl.GRPOTrainer(policy, lambda **_: rewards, arguments, dataset, processing_class=tiny.tokenizer())
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    return trainer


def turns_of(batch):
    def kept(name):
        return [
            ids[mask.bool()].tolist() for ids, mask in zip(batch[f"{name}_ids"], batch[f"{name}_mask"], strict=True)
        ]

    return list(zip(kept("prompt"), kept("completion"), strict=True))


@pytest.mark.parametrize(("beta", "scale"), [(0.0, "group"), (0.2, "batch")])
@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo", "gspo", "cispo"])
def test_advantages_losses_and_gradients_match_on_and_off_policy(loss_type, beta, scale, tmp_path):
    rewards = [1.0, 0.0, 0.5, 0.25, 0.5, 0.5, 0.5, 0.5, 0.0, 0.0, 3.0, 1.0]  # the middle group ties
    clip = {"epsilon": 0.05, "epsilon_high": 1.1 if loss_type == "cispo" else 0.08}
    shared = {"loss_type": loss_type, "beta": beta, "scale_rewards": scale, **clip}
    policy = Policy(tiny.model())
    adapter = tiny.adapter(policy.model)
    trainer = trl_trainer(tmp_path, adapter, rewards, **shared | IN_TRL.get(loss_type, {}))
    prompts = [{"prompt": text} for text in ("Hello there", "Hello you", "Hi") for _ in range(GROUP)]
    batch = trainer._generate_and_score_completions(prompts)

    with torch.no_grad(), policy.using(adapter):
        logprobs = [policy.logprobs([tiny.turn(*pair)], TEMPERATURE).tolist() for pair in turns_of(batch)]
    turns = [tiny.turn(*pair, values) for pair, values in zip(turns_of(batch), logprobs, strict=True)]
    assert len({len(turn.sampled_ids) for turn in turns}) > 2
    episodes = [Episode((), (), (turn,), reward=reward) for turn, reward in zip(turns, rewards, strict=True)]
    groups = with_advantages([Group(0, None, tuple(episodes[n : n + GROUP])) for n in (0, 4, 8)], scale)
    examples = [Example(episode.turns, (episode.advantage,)) for group in groups for episode in group.episodes]
    assert [example.advantages[0] for example in examples] == pytest.approx(batch["advantages"].tolist(), abs=1e-5)

    width = batch["completion_ids"].shape[1]
    batch["old_per_token_logps"] = torch.tensor([values + [0.0] * (width - len(values)) for values in logprobs])
    theirs = [
        getattr(trainer.model.base_model.model.get_submodule(path), half).default.weight
        for path in adapter
        for half in ("lora_A", "lora_B")
    ]
    config = {
        "model": {"name": "tiny"},
        "sampling": {"temperature": TEMPERATURE, "max_completion_length": LENGTH},
        "train": shared | {"num_iterations": 2, "max_grad_norm": 0, "token_budget": 40},
    }
    # TRL takes a loaded adapter as its KL reference too.
    learner, their_losses = Learner(policy, adapter, adapter if beta else BASE, load_config(config)), []

    def compare(*_):
        for ours, weight in zip(tensors(learner.adapter), theirs, strict=True):
            weight.data.copy_(ours.data)
        their_losses.append(trainer._compute_loss(trainer.model, batch))
        expected = torch.cat([part.flatten() for part in torch.autograd.grad(their_losses[-1], theirs)])
        found = torch.cat([tensor.grad.flatten() for tensor in tensors(learner.adapter)])
        assert (found - expected).norm() < 1e-3 * expected.norm()

    with register_optimizer_step_pre_hook(compare):
        report = learner.step(examples, learning_rate=3e-3)
    assert len(their_losses) == 2
    assert report.loss == pytest.approx(torch.stack(their_losses).mean().item(), abs=1e-4)
    clipping = "cispo_clip_ratio" if loss_type == "cispo" else "clip_ratio/region_mean"
    assert trainer._metrics["train"][clipping][-1] > 0, "the second pass should reach the clip"
