"""Each request's state in each layer: its spec, who holds which pages, and their storage."""
