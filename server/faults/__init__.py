"""Finds the problem or algorithm that crashed or hung a worker, and keeps it from doing so again."""
