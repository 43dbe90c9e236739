"""An AMD GPU as a device."""
