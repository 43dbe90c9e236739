"""The runtime inside a caller's process: a thin shell of locks around it, as the worker is one of sockets."""
