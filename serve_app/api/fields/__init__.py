"""The request fields that several dialects share, and the jobs that they describe."""
