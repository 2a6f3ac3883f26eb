"""The dataset format, and all that makes or caches it."""
