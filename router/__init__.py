"""The OpenAI HTTP API, all handling of text, and placement."""
