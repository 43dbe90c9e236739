"""The host as a device, and a kernel provider in NumPy."""
