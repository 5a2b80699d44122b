"""The OpenAI-compatible server. HTTP and the engine each have their own process and GIL."""
