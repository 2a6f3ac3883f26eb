"""A frozen language model's vectors, for a model to imitate."""
