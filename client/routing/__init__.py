"""Chooses a server for each call, retries it, and keeps resident tensors alive."""
