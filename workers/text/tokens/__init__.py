"""Text to token ids and back: the vocabulary, encoding, offsets and escaping."""
