"""The ways to run a model's backbone over the slots."""
