"""The Python client, which `import logprobe` gives, and `logprobe score` on top of it."""
