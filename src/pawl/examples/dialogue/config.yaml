# Teach a small model to ask a hotel's guest for the detail that their card lacks, and to note it in one word.
# A frozen model plays the guest. It takes minutes on a laptop's CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: guests.jsonl # columns: city, job, pet, drink, missing, answer
  eval_size: 100
  system: Ask the guest for the missing detail, then note it in one word.
  # A model has to succeed now and then before it can learn, and worked examples get it there.
  prompt:
    - {role: user, content: "Missing: name"}
    - {role: assistant, content: "What is your name?"}
    - {role: user, content: "My name is Emma."}
    - {role: assistant, content: Emma}
    - {role: user, content: "Missing: sport"}
    - {role: assistant, content: "What is your sport?"}
    - {role: user, content: "I love to play tennis on Sundays."}
    - {role: assistant, content: tennis}
    - {role: user, content: "Missing: {{ missing }}"}

env:
  use: dialogue
  max_turns: 2 # a question, then the note
  # With no `url` or `model`, the counterpart is the policy's own base, which costs no memory.
  counterpart:
    system: >-
      You are a hotel guest. Your city is {{ city }}. Your job is {{ job }}. Your pet is a {{ pet }}.
      Your drink is {{ drink }}. Answer in one short sentence.
    temperature: 0
    max_tokens: 12

rewards:
  - {use: exact_match, column: answer} # it reads the policy's last message
  - {use: "rewards.py:guest_said_it", weight: 0.2}

sampling:
  max_completion_length: 10

train:
  max_steps: 16
  prompts_per_step: 4

gate:
  by: missing
  metrics:
    - {use: exact_match, name: accuracy, column: answer}

run:
  name: dialogue
  log_completions: true
