"""`pawl schema`."""

import json

import pawl


def command() -> None:
    """Print a JSON Schema of the config, for an editor."""
    print(json.dumps(pawl.schema(), indent=2))
