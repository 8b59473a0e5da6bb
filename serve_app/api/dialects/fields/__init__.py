"""The fields that several bodies share, and their translation into parts of a request."""
