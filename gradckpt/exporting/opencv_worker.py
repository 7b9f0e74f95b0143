"""A script that runs a Caffe net in OpenCV: a pickled request on stdin, the pickled outputs on stdout.

OpenCV can corrupt its heap on an unusual layer, which must not take a training run down with it.
"""

import os
import pickle
import sys

import numpy as np


def main() -> None:
    with os.fdopen(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # OpenCV logs to stdout
        import cv2

        prototxt, caffemodel, feeds, names = pickle.load(sys.stdin.buffer)
        outputs = []
        for feed in feeds:
            # From memory, as OpenCV cannot open every path that Python can.
            net = cv2.dnn.readNetFromCaffe(np.fromfile(prototxt, np.uint8), np.fromfile(caffemodel, np.uint8))
            for name, values in feed.items():
                net.setInput(values, name)
            outputs.append(net.forward(names))
        pickle.dump(outputs, answer)


if __name__ == "__main__":
    main()
