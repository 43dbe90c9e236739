"""Programs: how they are stored, asked for, and run."""
