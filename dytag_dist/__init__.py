"""Distributed training on dynamic text-attributed graphs."""
