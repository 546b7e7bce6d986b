"""Kernels in C, compiled once for each machine and dtype."""
