"""The parts of `moment_pair`."""
