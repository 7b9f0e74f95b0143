"""Checks generated text against the original model, at full size, without the memory of an eager step."""

from gradckpt.verify.compare import Verdict, verify_program
from gradckpt.verify.file import verify_file

__all__ = ["Verdict", "verify_file", "verify_program"]
