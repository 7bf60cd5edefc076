"""The HTTP API, in the shapes that OpenAI clients expect."""
