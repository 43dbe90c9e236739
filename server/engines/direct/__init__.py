"""Our own convolution kernels for NVIDIA GPUs: CUDA C++ templates, compiled for one problem each."""
