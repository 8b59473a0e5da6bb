import os

# Read when huggingface_hub is imported, which conftest.py does at once.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
