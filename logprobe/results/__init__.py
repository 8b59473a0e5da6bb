"""What the client returns, and how it is displayed."""
