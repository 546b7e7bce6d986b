# Train an agent as it is: agent.py has its own loop, prompts and tool. It takes minutes on a laptop's CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: questions.jsonl # columns: question, answer, asks_for
  eval_size: 100

env:
  use: agent.py:rollout # what it returns is the reward
  range: [0, 1]
  max_turns: 2 # a call, then the answer. An episode that asks for more earns the lowest reward.

sampling:
  max_completion_length: 36

train:
  max_steps: 12
  prompts_per_step: 6

gate:
  by: asks_for

run:
  name: agent
  log_completions: true
