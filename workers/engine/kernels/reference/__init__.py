"""Plain PyTorch, for any device. The other kernels are checked against these."""
