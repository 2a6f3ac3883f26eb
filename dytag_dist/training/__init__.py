"""The training loop, its strategies, and evaluation."""
