"""Batch jobs: packing their items, uploading them, and fetching their results."""
