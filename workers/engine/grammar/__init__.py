"""Constraints on generated text."""
