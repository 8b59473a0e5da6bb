"""Model runners: the ways to run a model's backbone over the slots of the KV cache."""
