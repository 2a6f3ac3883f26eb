"""The worker group, its collectives, and its line to whoever started it."""
