"""Parses what PEFT saves, and matches it to the model as `Deltas`."""
