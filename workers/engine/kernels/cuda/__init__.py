"""Triton kernels, graphs and copies, none of which waits for the device."""
