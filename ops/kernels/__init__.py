"""The ops' Triton kernels and their launchers. Imported only when a tensor is on a GPU.

A kernel's constant DEPENDENT says that it uses programmatic dependent launch: see `gpu.launch`.
"""
