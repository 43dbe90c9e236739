"""Programs: whole networks that are built as graphs, stored on the servers and called by name."""
