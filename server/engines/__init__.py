"""An engine is a device plus the kernel providers that run on it. `registry` puts each engine together."""
