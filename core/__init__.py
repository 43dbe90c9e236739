"""Types and validation that the SDK and the server share. Internal: programs use `convserve.client`."""
