"""The Sampler seam, and the built-in engine behind it."""
