"""Data frames with mixed column types."""
