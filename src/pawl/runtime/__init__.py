"""A model as a job uses it: what is known before its weights load, and the loaded model with its sampler."""
