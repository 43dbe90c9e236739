"""Device memory: the pool, resident tensors, and one task's buffers."""
