"""Runs a step's plan on the device, and the start-up that prepares for this."""
