"""HTTP to one model's API, on a server or in this process."""
