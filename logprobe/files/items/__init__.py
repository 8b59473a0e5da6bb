"""Turns records into the items that are scored, with their labels."""
