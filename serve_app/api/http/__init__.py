"""What surrounds every route: access, deadlines, errors, logs and metrics."""
