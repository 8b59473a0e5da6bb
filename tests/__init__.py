import gc
import os

# Read when huggingface_hub is imported, which conftest.py does at once.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# With torch and transformers loaded, each full collection walks millions of objects.
gc.set_threshold(100_000, 20, 100)
