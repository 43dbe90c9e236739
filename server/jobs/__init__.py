"""Batch jobs. Front ends store them and hand out results, the scheduler runs them, and all meet in the job folder."""
