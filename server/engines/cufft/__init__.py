"""The kernel provider that convolves by FFT, through cuFFT."""
