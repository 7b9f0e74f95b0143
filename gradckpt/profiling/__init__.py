"""Measures what a plan saves and costs: `profile`, `explain` and `fit`."""
