"""Traces a function of tensors, splits it at attention, compiles the pieces and captures them."""
