"""The process that owns one device: a thin shell of sockets around the runtime."""
