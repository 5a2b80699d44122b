"""Runs a `Plan` on the device and brings back its `Result`; and the start-up that prepares this."""
