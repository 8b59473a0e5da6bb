"""Generated text: stop strings, and its split into reasoning, content and tool calls."""
