"""Text and token ids: vocabulary bytes, offsets, chat templates and stop strings."""
