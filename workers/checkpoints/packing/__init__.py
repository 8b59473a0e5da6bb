"""The one layout in which quantised weights are held, whatever their format."""
