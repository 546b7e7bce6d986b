"""Translating configs from and to other tools, with every key accounted for."""
