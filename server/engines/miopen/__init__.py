"""The kernel provider for MIOpen."""
