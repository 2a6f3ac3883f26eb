"""Language models that turn text into vectors."""
