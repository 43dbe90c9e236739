"""Chooses an algorithm for a problem, by timing the candidates and checking their results."""
