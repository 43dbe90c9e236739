"""Batch jobs. Front ends take them in and hand results out, the clerk runs them, and all meet in the job folder."""
