"""The temporal index, splits, negatives and batches."""
