# Teach a small model to route support tickets. It takes a few minutes on a laptop's CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: tickets.jsonl # columns: ticket, team
  system: "Route each support ticket. Answer with one word: payment, delivery, return, login or website."
  # A model has to succeed now and then before it can learn, and examples get it there.
  # They cost almost nothing: what prompts share is computed once.
  prompt:
    - {role: user, content: "There is a fee on my statement that should not be there."}
    - {role: assistant, content: payment}
    - {role: user, content: "Where is my package?"}
    - {role: assistant, content: delivery}
    - {role: user, content: "These boots do not fit, so I am sending them back."}
    - {role: assistant, content: return}
    - {role: user, content: "I cannot log in."}
    - {role: assistant, content: login}
    - {role: user, content: "Your home page is down."}
    - {role: assistant, content: website}
    - {role: user, content: "{{ ticket }}"}

rewards:
  - {use: exact_match, column: team}
  - {use: "rewards.py:names_a_team", weight: 0.1}

sampling:
  max_completion_length: 4

train:
  max_steps: 60

gate:
  by: team
  metrics:
    - {use: exact_match, name: accuracy, column: team}

run:
  name: tickets
  log_completions: true
