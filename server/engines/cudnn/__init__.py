"""The kernel provider for cuDNN."""
