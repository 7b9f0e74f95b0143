"""The gradckpt command."""
