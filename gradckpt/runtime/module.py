"""The drop-in module that a generated file subclasses."""

import contextlib

running_originals = contextlib.nullcontext
