"""What serving a model needs of transformers: its files, its interfaces and its private names."""
