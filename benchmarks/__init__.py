"""Measurements of speed, memory and error rates. Each prints ratios or rates from one run."""
