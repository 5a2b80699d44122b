"""The ops' Triton kernels. Imported only when a tensor is on a GPU."""
