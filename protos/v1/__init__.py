"""Package convserve.v1. Regenerate the stubs with `make protos`."""
