"""Images in prompts: decoding, the checkpoint's processor, and their placeholders."""
