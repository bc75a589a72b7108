"""Support for meta-estimators."""
