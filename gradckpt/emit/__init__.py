"""Writes a plan as one readable Python file."""
