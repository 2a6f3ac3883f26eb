"""Comparisons: a grid of runs, the folder that remembers it, and the tests between its rows."""
