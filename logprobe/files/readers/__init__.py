"""Reads text, JSON, CSV and Parquet files as records."""
