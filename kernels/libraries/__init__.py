"""Other libraries' kernels that run in this process, so that the profiler can time them and a client launch them."""
