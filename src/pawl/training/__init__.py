"""From episodes to a better adapter. Start with `loop.py`."""
