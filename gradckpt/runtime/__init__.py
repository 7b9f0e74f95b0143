"""What a generated file imports."""
