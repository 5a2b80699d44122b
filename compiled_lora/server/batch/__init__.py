"""Answers a file of requests in OpenAI's batch format, so that a second run can finish it."""
