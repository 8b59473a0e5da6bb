"""`logprobe.compare`: how far models are from a base, over the whole vocabulary."""
