"""A job on its way to the engine's replicas: placement, splitting and retries."""
