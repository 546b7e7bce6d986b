# Teach a small model to work a repair desk. The problems and the rewards come from a server, so start one first:
#   python server.py        needs `pip install openenv`
#   python flat_server.py   has one global episode; add env.use=http to each pawl command
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

# A few demonstrations on easy reports teach the form of an action. Choosing well is left to GRPO.
sft:
  data: demonstrations.jsonl # columns: system, prompt, completion
  num_train_epochs: 2
  rows_per_step: 4
  learning_rate: 7e-4
  lr_scheduler_type: linear

env:
  use: openenv
  url: http://127.0.0.1:7860
  num_prompts: 160
  range: [-0.1, 1] # an invalid action earns -0.1
  tasks: # `reset` is what the server is sent
    - reset: {task_id: assign, difficulty: easy}
      system: &assign Send a plumber, electrician, locksmith or cleaner. Answer in JSON.
      prompt: "{{ observation.report }}"
    - reset: {task_id: assign, difficulty: hard}
      system: *assign
      prompt: "{{ observation.report }}"
    - reset: {task_id: locate, difficulty: hard}
      weight: 2
      system: Which floor is the fault on? Answer in JSON.
      prompt: "{{ observation.report }}"

data:
  eval_size: 160

sampling:
  max_completion_length: 12

train:
  max_steps: 20

run:
  name: repair-desk
  log_completions: true
