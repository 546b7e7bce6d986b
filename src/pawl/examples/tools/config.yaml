# Teach a small model to look an order up, and then to answer from what it finds. It takes minutes on a laptop's CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: questions.jsonl # columns: question, answer, asks_for
  eval_size: 100
  system: Look the order up, then answer with one word.
  # A model has to succeed now and then before it can learn, and worked examples get it there.
  # They cost almost nothing: what prompts share is computed once.
  prompt:
    - {role: user, content: "Who made order 87?"}
    - {role: assistant, content: '<tool_call>{"name": "order", "arguments": {"number": 87, "field": "buyer"}}</tool_call>'}
    - {role: tool, content: Emma}
    - {role: assistant, content: Emma}
    - {role: user, content: "Where is order 52 headed?"}
    - {role: assistant, content: '<tool_call>{"name": "order", "arguments": {"number": 52, "field": "city"}}</tool_call>'}
    - {role: tool, content: Madrid}
    - {role: assistant, content: Madrid}
    - {role: user, content: "What does order 31 contain?"}
    - {role: assistant, content: '<tool_call>{"name": "order", "arguments": {"number": 31, "field": "item"}}</tool_call>'}
    - {role: tool, content: sofa}
    - {role: assistant, content: sofa}
    - {role: user, content: "When is order 64 due?"}
    - {role: assistant, content: '<tool_call>{"name": "order", "arguments": {"number": 64, "field": "day"}}</tool_call>'}
    - {role: tool, content: Sunday}
    - {role: assistant, content: Sunday}
    - {role: user, content: "{{ question }}"}

env:
  use: tools
  tools: ["tools.py:order"]
  max_turns: 2 # a call, then the answer

rewards:
  - {use: exact_match, column: answer} # it reads the last message

sampling:
  max_completion_length: 36

train:
  max_steps: 12
  prompts_per_step: 6

gate:
  by: asks_for

run:
  name: tools
  log_completions: true
