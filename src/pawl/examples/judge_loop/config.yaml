# Three types of prompt, each with its own check, and a judge over all of them. Everything is local:
#
#     pawl improve config.yaml --rounds 2
#
# This runs the one-line functions that the model writes. They are contained, which needs Linux.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: prompts.jsonl # columns: type, question, and answer or tests where there is one
  eval_size: 200
  system: Answer in one short line.
  # A model has to succeed now and then before it can learn, and examples get it there.
  prompt:
    - {role: user, content: "Ben has 6 pens and loses 2. How many are left?"}
    - {role: assistant, content: "6 - 2 = 4"}
    - {role: user, content: "Write a Python function f(x) that returns x plus 9."}
    - {role: assistant, content: "f = lambda x: x + 9"}
    - {role: user, content: "Say something nice about my soup."}
    - {role: assistant, content: "It is delicious."}
    - {role: user, content: "{{ question }}"}

rewards:
  # `required`: a wrong answer earns nothing from the judge, and costs no call.
  # For fractions, roots and formulas, install pawl-rl[math] and write `use: math`.
  - {use: number, column: answer, when: {type: math}, required: true}
  - {use: python_tests, column: tests, when: {type: code}, required: true, allow_execution: true}
  # With no `url` or `model`, the judge is the policy's own base, which costs no memory and is a poor judge.
  # For real work, name a larger one.
  - use: judge
    mode: probability
    rubric: Is the answer friendly?
    labels: {"Yes": 1, "No": 0}

sampling:
  num_generations: 8
  max_completion_length: 16

train:
  max_steps: 12 # in each round

gate:
  by: type
  metrics: # neither asks the judge
    - {use: "metrics.py:right"}
    - {use: contains, name: regression, column: answer, data: regression.jsonl, tolerance: 0.05}

run:
  name: judge-loop
