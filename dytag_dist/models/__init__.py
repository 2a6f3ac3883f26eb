"""One file a model, and the layers they share."""
