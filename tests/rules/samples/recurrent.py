"""RNN, GRU and LSTM. Their weights are fed, like weights that the graph computes."""

import numpy as np

from ..harness import F, S

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op_type, direction="forward", bias=True, lengths=None, state=False, peepholes=False, steps=3, **attrs):
    ways, rows, batch, hidden = 1 + (direction == "bidirectional"), 2 * GATES[op_type], len(lengths or [0, 0]), 2
    inputs = [
        F(steps, batch, 1),
        F(ways, rows, 1, low=-1, high=1),
        F(ways, rows, hidden, low=-0.9, high=0.9),
        F(ways, 2 * rows, low=-0.5, high=0.5) if bias else None,
        None if lengths is None else np.array(lengths, np.int32),
        F(ways, batch, hidden, low=-0.8, high=0.8) if state else None,
        F(ways, batch, hidden, low=-1.2, high=1.2) if state and op_type == "LSTM" else None,
        F(ways, 3 * hidden, low=-0.7, high=0.7) if peepholes else None,
    ]
    while inputs[-1] is None:
        inputs.pop()
    attrs = {"outputs": 3 if op_type == "LSTM" else 2, "step": 1e-3, **attrs}
    return S(op_type, *inputs, hidden_size=hidden, direction=direction, **attrs)


SAMPLES = [
    layer("RNN", bias=False, outputs=1),
    layer("RNN", "bidirectional", lengths=[3, 1], state=True),
    layer("GRU", "reverse", state=True),
    layer("GRU", "bidirectional", lengths=[3, 1], linear_before_reset=1),
    layer("LSTM", state=True),
    layer("LSTM", "reverse", lengths=[2, 3], state=True, peepholes=True),
]
