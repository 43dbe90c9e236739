"""The streams that carry many requests: Exchange over gRPC, and lanes through shared memory."""
