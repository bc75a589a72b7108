"""Exact nearest-neighbor search algorithms."""
