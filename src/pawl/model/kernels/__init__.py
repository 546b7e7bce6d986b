"""The arithmetic of a decoder. `plain.Kernels` defines it in PyTorch, and the CPU's and CUDA's kernels override it."""
