"""What `logprobe.compare` needs of a model in this process."""
