"""Chat templates: rendering conversations, and probing what a template does."""
