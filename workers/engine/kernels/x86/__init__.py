"""Float32 kernels for x86 CPUs, which numba compiles at the first start and keeps on disk."""
