"""JSON schemas: walking them, and checking what a grammar can enforce."""
