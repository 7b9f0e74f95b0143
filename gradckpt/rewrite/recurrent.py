"""oneDNN's LSTM leaves out what its backward needs when gradients are off, as they are inside a scheduled forward."""

from torch.fx import Graph

from gradckpt import graph as g
from gradckpt.ops import aten
from gradckpt.runtime.primitives import lstm_layer


def keep_lstm_workspaces(graph: Graph) -> None:
    for node in g.find(graph, aten.mkldnn_rnn_layer.default):
        node.target = lstm_layer
