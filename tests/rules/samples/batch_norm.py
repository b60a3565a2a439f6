"""BatchNormalization by stored statistics."""

from ..harness import F, P, S

SAMPLES = [
    S("BatchNormalization", F(2, 3, 2, 2), F(3), F(3, low=-1), F(3, high=1), P(3)),
    S("BatchNormalization", F(3, 2), F(2), F(2, low=-1), F(2, high=1), P(2), epsilon=0.3, momentum=0.5, opset=9),
    S("BatchNormalization", F(2, 2, 3, low=4, high=6), F(2), F(2, low=-1), F(2, low=4, high=6), P(2)),
]
