"""Counters and heartbeats in shared memory, and the page that Prometheus scrapes."""
