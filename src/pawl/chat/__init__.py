"""The Chat seam: a frozen model to talk to."""
