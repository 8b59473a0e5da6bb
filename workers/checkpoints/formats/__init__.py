"""The quantised formats: which of a checkpoint's tensors make up a weight, and how."""
