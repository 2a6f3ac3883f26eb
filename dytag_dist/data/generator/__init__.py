"""Synthetic datasets shaped like the DTGB graphs, with a signal in their text and in their history."""
