"""What users hand in and get back: settings, requests and outputs. Nothing here imports torch."""
