"""The decode service: obtains the KV of a prompt and generates from it."""
