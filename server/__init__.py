"""The server. It is internal: programs use the `convserve` command and gRPC. docs/architecture.md is its map."""
