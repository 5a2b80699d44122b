"""Loads a transformers model, unchanged, and connects it to our ops."""
