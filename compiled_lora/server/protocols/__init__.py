"""The HTTP APIs. Each translates its requests into a `Job`, and events into its responses."""
