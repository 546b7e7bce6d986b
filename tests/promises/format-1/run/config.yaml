model:
  name: /project/base
  revision: null
  adapter: null
  chat_template: auto
  chat_template_kwargs: {}
  device: cpu
  dtype: float32
  quantize: null
  init_kwargs: {}
data:
  train: /project/rows.jsonl
  eval: null
  subset: null
  split: train
  eval_split: test
  revision: null
  eval_size: 4
  watch_size: null
  split_by: null
  prompt: null
  system: null
env:
  use: single
rewards:
  - use: /project/rewards.py:varied
    name: null
    weight: 1.0
    when: {}
    required: false
    range:
      - 0.0
      - 1.1
    on_error: unscored
    timeout: null
    concurrency: null
    tolerance: null
    data: null
lora:
  r: 2
  alpha: 32
  dropout: 0.0
  target_modules:
    - q_proj
    - v_proj
sampling:
  num_generations: 3
  max_prompt_length: null
  long_prompts: truncate
  max_completion_length: 3
  min_completion_length: 0
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  min_p: 0.0
  repetition_penalty: 1.0
  stop: []
  engine: builtin
  urls: []
  api_key_env: null
  timeout: 600
  retries: 5
  gpu_memory_utilization: 0.3
  max_batch_size: auto
  cache_tokens: auto
train:
  max_steps: 2
  num_train_epochs: 1.0
  learning_rate: 2e-05
  lr_scheduler_type: constant
  warmup_ratio: 0.0
  warmup_steps: 0
  weight_decay: 0.0
  max_grad_norm: 1.0
  prompts_per_step: 2
  loss_type: dapo
  epsilon: 0.2
  epsilon_high: null
  beta: 0.0
  scale_rewards: group
  num_iterations: 1
  mask_truncated_completions: false
  replace_tied_groups: 0
  max_tied_steps: 20
  max_unscored: 0.5
  max_staleness: 0
  max_inflight: null
  score_centering: false
  max_logprob_gap: auto
  token_budget: auto
  gradient_checkpointing: auto
  shard_base: false
  audit: true
  seed: 0
sft:
  max_steps: 1
  num_train_epochs: 1.0
  learning_rate: 0.0002
  lr_scheduler_type: constant
  warmup_ratio: 0.0
  warmup_steps: 0
  weight_decay: 0.0
  max_grad_norm: 1.0
  data: /project/demos.jsonl
  completion: null
  rows_per_step: 16
  max_length: null
gate:
  enabled: true
  metrics: []
  by: null
  alpha: 0.05
  min_gain: 0.0
  temperature: 0.0
  samples: null
  guards:
    empty: 0.05
    truncated: 0.1
    repetitive: 0.1
    unscored: 0.05
    length: 3.0
    same_answer: 0.95
    general_ability: 0.5
run:
  name: run
  dir: /project/run
  save_steps: 50
  save_total_limit: null
  eval_steps: 0
  stop_on_collapse: true
  logging_steps: 1
  log_completions: false
  merge: true
  report_to: []
  push_to_hub: null
  hub_private: true
