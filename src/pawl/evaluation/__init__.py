"""Scoring models on held-out rows, and deciding whether one is better. Only `evaluate.py` needs torch."""
