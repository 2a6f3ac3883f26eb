"""What a job will hold in memory, and where it goes."""
