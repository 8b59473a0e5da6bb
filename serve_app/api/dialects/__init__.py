"""One module for each API: its bodies, their translation into a request, and its replies."""
