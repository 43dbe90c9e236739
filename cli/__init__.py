"""The `convserve` command."""
