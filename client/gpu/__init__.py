"""Arrays on an NVIDIA GPU: their libraries, their streams, and the CUDA driver."""
