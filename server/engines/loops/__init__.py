"""Loop kernels: what the compiler generates, and each device renders in its own way."""
