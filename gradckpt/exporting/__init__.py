"""Export a model's inference graph to ONNX or Caffe, and check the result in a real runtime."""
