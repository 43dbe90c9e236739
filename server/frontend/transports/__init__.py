"""What carries many requests: Exchange streams over gRPC, and lanes through shared memory or over TCP."""
