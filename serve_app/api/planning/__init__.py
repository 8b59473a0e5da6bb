"""The one path from a job to the pieces of a reply."""
