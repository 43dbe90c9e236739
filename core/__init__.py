"""What both ends agree on. Internal: programs use `convserve.client`."""
