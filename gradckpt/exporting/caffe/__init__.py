"""Translate an aten graph to stock BVLC Caffe layers."""
