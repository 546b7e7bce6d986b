"""Scoring episodes: built-in verifiers, the user's functions, and routing rows to them."""
