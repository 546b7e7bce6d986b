# Teach Qwen3 to solve GSM8K's word problems, on one GPU of 16 GB or more. It needs the `datasets` extra.
# On a laptop, a smaller model that does not think first takes the same path, in a run too short to prove a gain:
#   pawl train config.yaml model.name=Qwen/Qwen3-0.6B model.chat_template_kwargs.enable_thinking=false \
#     sampling.max_completion_length=256 train.prompts_per_step=2 train.max_steps=20 data.eval_size=50 run.name=laptop
model:
  name: Qwen/Qwen3-1.7B

data:
  train: hf://openai/gsm8k # columns: question, answer
  eval: hf://openai/gsm8k # its `test` split, for the gate
  subset: main
  prompt: "{{ question }}\nPut the final number in \\boxed{}."

rewards:
  - {use: number, column: answer} # the reference is what follows #### in the worked solution

sampling:
  max_completion_length: 2048 # thinking and answer together

train:
  max_steps: 200
  replace_tied_groups: 2 # a problem that is always or never solved teaches nothing

gate:
  temperature: 0.6 # as it will be served: greedy thinking can loop
  samples: 1

run:
  name: gsm8k
  save_steps: 25
