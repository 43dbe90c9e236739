"""Rewrites turn a problem into simpler ones, for every engine."""
