"""The stored programs: their file format and their folder."""
