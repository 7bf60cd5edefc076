"""Conversations: tools, reasoning, structured output, and history in the model's own tokens."""
