"""Tuning, comparing, reporting and tracking."""
