"""From tokens and advantages to a better adapter."""
