"""The server. Internal: programs use the `convserve` command and the gRPC contract."""
