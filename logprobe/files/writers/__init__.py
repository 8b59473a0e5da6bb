"""Writes rows and their results as a CSV or Parquet table."""
