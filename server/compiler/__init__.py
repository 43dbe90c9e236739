"""Turns a program's graph into instructions over buffers. It touches no device."""
