"""What stands behind the Serve handles: the tokenizer service and the engine replicas."""
