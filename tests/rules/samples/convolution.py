"""Conv and ConvTranspose."""

from ..harness import F, S

SAME = ("SAME_UPPER", "SAME_LOWER")

SAMPLES = [
    S("Conv", F(2, 2, 5), F(3, 2, 2), F(3)),
    S("Conv", F(2, 2, 8), F(2, 2, 2), strides=[3], dilations=[2], pads=[3, 0]),
    S("Conv", F(2, 4, 4, 3), F(2, 2, 2, 2), F(2), group=2, strides=[2, 1], pads=[1, 0, 0, 1]),
    S("Conv", F(2, 2, 4, 3), F(4, 1, 3, 2), group=2, pads=[1, 1, 1, 1], dilations=[1, 2]),
    S("Conv", F(1, 2, 3, 2, 3), F(2, 2, 2, 1, 2), strides=[2, 1, 1], auto_pad="VALID"),
    S("Conv", F(1, 1, 7, 8), F(1, 1, 4, 4), kernel_shape=[4, 4], strides=[2, 2], auto_pad="SAME_UPPER"),
    S("Conv", F(1, 2, 4, 3), F(1, 2, 3, 2), strides=[2, 1], auto_pad="SAME_LOWER"),
    S("Conv", F(1, 2, 4, 3), F(2, 2, 1, 1), strides=[2, 2], auto_pad="SAME_LOWER", opset=11),
    S("Conv", F(0, 2, 4), F(3, 2, 2), F(3)),
    S("ConvTranspose", F(2, 2, 3), F(2, 3, 2), F(3)),
    S("ConvTranspose", F(1, 4, 2, 2), F(4, 1, 3, 3), F(2), strides=[2, 2], output_padding=[1, 1], group=2),
    S("ConvTranspose", F(2, 2, 3), F(2, 2, 3), strides=[3], dilations=[2], pads=[2, 1], output_padding=[2]),
    S("ConvTranspose", F(1, 2, 2, 1, 2), F(2, 1, 2, 2, 1), strides=[1, 2, 2], auto_pad="VALID"),
    *(S("ConvTranspose", F(1, 2, 3, 2), F(2, 1, 3, 1), strides=[2, 2], auto_pad=mode) for mode in SAME),
    S("ConvTranspose", F(1, 1, 3), F(1, 2, 3), strides=[2], output_padding=[1], auto_pad="SAME_UPPER"),
    S("ConvTranspose", F(1, 1, 3, 2), F(1, 2, 3, 2), strides=[2, 2], output_shape=[6, 5]),
    S("ConvTranspose", F(1, 1, 3), F(1, 2, 3), strides=[2], output_shape=[4], auto_pad="SAME_UPPER"),
]
