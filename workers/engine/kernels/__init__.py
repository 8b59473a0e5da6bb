"""The same few functions for each kind of hardware."""
