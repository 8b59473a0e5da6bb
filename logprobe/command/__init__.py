"""The `logprobe score` command: its flags, a run over a file, and what it prints."""
