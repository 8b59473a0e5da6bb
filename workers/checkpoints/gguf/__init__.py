"""GGUF, llama.cpp's format: one file with a model's config, tokenizer, templates and weights."""
