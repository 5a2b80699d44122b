"""Loads a transformers model, describes it as a spec, and connects it to our ops."""
