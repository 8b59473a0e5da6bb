"""`logprobe score`: a client of a running server. It needs neither Ray nor torch."""
