"""Studies: what is searched, which trial runs or stops next, and the folder that remembers it."""
