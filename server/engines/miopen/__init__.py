"""The MIOpen engine."""
