"""Traces a function of tensors, splits it at boundary ops, then compiles and caches it."""
