"""EAGLE-3: a one-layer head that drafts from the target model's hidden states."""
