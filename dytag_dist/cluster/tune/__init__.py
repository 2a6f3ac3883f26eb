"""Many jobs at once, each a Ray Tune trial. Nothing here knows what the jobs are, or how they are chosen."""
