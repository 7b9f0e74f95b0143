"""Runs nets in BVLC Caffe, under Caffe's own Python 3.8. Each line of input names a job; an empty line answers it."""

import json
import sys

import caffe
import numpy as np

for line in sys.stdin:
    prototxt, caffemodel, inputs, outputs = json.loads(line)
    net = caffe.Net(prototxt, caffe.TEST, weights=caffemodel)
    for name, values in np.load(inputs).items():
        net.blobs[name].reshape(*values.shape)
        net.blobs[name].data[...] = values
    np.savez(outputs, **net.forward())
    print(flush=True)
