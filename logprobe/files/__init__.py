"""`logprobe score`: files in and out of the client."""
