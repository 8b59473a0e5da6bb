"""Programs that use the API."""
