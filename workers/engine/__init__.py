"""The inference engine. It deals in ids and arrays, and imports no Ray."""
