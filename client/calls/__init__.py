"""A call's operands, request and results. Nothing here does any I/O."""
