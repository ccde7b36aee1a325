"""Process groups, collectives, and a file for each kind of parallelism."""
