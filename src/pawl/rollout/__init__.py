"""Playing episodes, and deciding which to play next."""
