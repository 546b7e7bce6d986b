"""A language model as a reward."""
