"""What the Python client and the command's flags default to."""

URL = "http://127.0.0.1:8000"
BATCH_SIZE = 32
CONCURRENCY = 4
