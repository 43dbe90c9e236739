"""An NVIDIA GPU as a device, with the kernels of our own that it needs for copies and pooling."""
