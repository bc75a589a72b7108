"""The empirical measure: metrics, approximate search and subsampling."""
