"""Everything that touches transformers: its files, its interfaces and its private names."""
