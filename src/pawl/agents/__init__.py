"""Training an agent that runs its own loop against OpenAI's API: `env.use: file.py:function`."""
