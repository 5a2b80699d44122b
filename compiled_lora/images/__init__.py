"""Images on the host: where they come from, how they are decoded, and their place in a prompt."""
