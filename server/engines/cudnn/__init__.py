"""The cuDNN engine."""
