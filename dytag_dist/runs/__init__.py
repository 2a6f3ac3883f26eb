"""A run's folder, its lease, checkpoints and logs, and the resolving of its config."""
