"""Padding, resizing, sampling and rearranging images."""

import numpy as np

from ..harness import Const, F, S


def floats(*values):
    return np.array(values, np.float32)


def ints(*values):
    return np.array(values, np.int64)


PAD_MODES = ["constant", "edge", "reflect", "wrap"]

PADDING = [
    *(S("Pad", F(2, 3, 4), [0, 1, 2, 0, 2, 1], mode=mode, opset=19) for mode in PAD_MODES),
    *(S("Pad", F(4, 5), ints(-1, 2, 1, -2), mode=mode, opset=19) for mode in PAD_MODES),
    *(S("Pad", F(2, 3, 2), ints(1, 2, 0, 1), None, ints(-1, 1), mode=mode) for mode in PAD_MODES[:3]),
    S("Pad", F(2, 3), [2, 1], None, [-1], mode="reflect"),
    S("Pad", F(2, 3), [0, 3, 0, 3], mode="wrap", opset=19),
    S("Pad", F(2, 3), [1, -1, 0, 2], F()),
    S("Pad", F(2, 3), [1, 2], F(1), [1]),
    S("Pad", F(2, 3), [1, 1, 0, 0], Const(np.float32(-3))),
    S("Pad", F(0, 3), [0, 1, 0, 1]),
    S("Pad", F(2, 3), pads=[1, 0, 0, 2], value=1.5, opset=9),
    S("CenterCropPad", F(5, 2, 3), [2, 5, 3]),
    S("CenterCropPad", F(2, 3, 4), ints(1, 6), axes=[-1, 1]),
]


def scaled(x, *scales, **attrs):
    return S("Resize", x, None, Const(floats(*scales)), opset=19, **attrs)


def sized(x, sizes, **attrs):
    return S("Resize", x, None, None, sizes, opset=19, **attrs)


CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 3.0, "opset": 19}
TRANSFORMATIONS = ["half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]

RESIZING = [
    *(scaled(F(1, 2, 5, 7), 1, 1, scale, scale, mode=mode) for mode in ("nearest", "linear") for scale in (2, 1.5)),
    *(scaled(F(3, 4), 1.4, 0.6, mode="linear", coordinate_transformation_mode=name) for name in TRANSFORMATIONS),
    scaled(F(1, 1, 2, 3), 1, 1, 3, 2, coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
    scaled(F(2, 3), 2, 3),
    scaled(F(2, 4, 2), 1, 0.7, 1, nearest_mode="ceil"),
    scaled(F(1, 1, 4, 4), 0.8, 1.3, axes=[3, 2], mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5),
    scaled(F(1, 1, 2, 2, 3), 1, 1, 1.5, 2, 0.7, mode="linear"),
    sized(F(2, 1, 3, 4), ints(2, 1, 5, 3), mode="cubic"),
    sized(F(2, 1, 3, 4), ints(2, 1, 5, 3)),
    sized(F(1, 3, 2, 2), [1, 4, 3, 2], mode="linear"),
    sized(F(1, 1, 5, 6), [1, 1, 2, 4], mode="linear", antialias=1),
    sized(F(1, 1, 5, 6), [1, 1, 3, 7], mode="cubic", antialias=1, exclude_outside=1),
    sized(F(1, 1, 3, 5), [4, 4], axes=[2, 3], mode="linear", keep_aspect_ratio_policy="not_larger"),
    sized(F(1, 1, 3, 5), ints(4, 4), axes=[2, 3], keep_aspect_ratio_policy="not_smaller"),
    S("Resize", F(3, 4), None, floats(1.45, 1.9), mode="linear", step=1e-3),
    S("Resize", F(3, 4), floats(0.13, -0.21, 0.83, 1.11), None, [4, 5], mode="linear", step=1e-3, **CROP),
    S("Resize", F(3, 4), floats(0.13, -0.21, 0.83, 1.11), None, [4, 5], **CROP),
    S("Resize", F(3, 4), Const(floats(0.7, 0.6)), Const(floats(0.6, 1.7)), mode="linear", opset=11),
    S("Resize", F(4, 3), Const(floats(0.6, 1.7)), opset=10),
    S("Upsample", F(1, 1, 2, 3), Const(floats(1, 1, 2, 1.5)), mode="linear", opset=9),
    S("Upsample", F(1, 1, 2, 3), scales=[1.0, 1.0, 2.0, 2.0], opset=7),
]

GRID_STEP = {"step": 1e-3, "opset": 20}
SAMPLING = [
    *(
        S("GridSample", F(2, 2, 3, 4), F(2, 2, 2, 2), mode=mode, padding_mode=pad, align_corners=i % 2, **GRID_STEP)
        for i, (mode, pad) in enumerate(
            (mode, pad) for mode in ("linear", "nearest", "cubic") for pad in ("zeros", "border", "reflection")
        )
    ),
    S("GridSample", F(1, 2, 2, 3, 2), F(1, 2, 1, 2, 3, low=-1.2, high=1.2), **GRID_STEP),
    S("GridSample", F(1, 1, 3, 3), F(1, 2, 2, 2, low=-1, high=1), mode="bilinear", step=1e-3, opset=16),
    S("AffineGrid", F(2, 2, 3), [2, 1, 3, 4], opset=20),
    S("AffineGrid", F(1, 3, 4), ints(1, 2, 2, 3, 2), align_corners=1, opset=20),
    S("DeformConv", F(1, 1, 3, 3), F(2, 1, 2, 2), F(1, 8, 2, 2), step=1e-3, opset=19),
    S(
        "DeformConv",
        *(F(2, 4, 3, 2), F(2, 2, 2, 1), F(2, 8, 2, 2), F(2), F(2, 4, 2, 2)),
        **{"group": 2, "offset_group": 2, "pads": [1, 0, 0, 1], "strides": [1, 2], "dilations": [2, 1]},
        step=1e-3,
        opset=19,
    ),
]

BOXES = floats([0.33, 0.62, 3.14, 2.47], [-1.72, 1.13, 2.21, 5.36], [1.21, 1.32, 1.63, 1.84])
POOLED = {"output_height": 2, "output_width": 3, "step": 1e-3}
REGIONS = [
    S("RoiAlign", F(2, 2, 4, 4), BOXES, ints(1, 0, 1), **POOLED),
    S("RoiAlign", F(2, 1, 3, 4), BOXES, ints(1, 0, 1), sampling_ratio=2, spatial_scale=0.7, **POOLED),
    S("RoiAlign", F(2, 1, 4, 4), BOXES, ints(1, 0, 1), mode="max", **POOLED),
    S("RoiAlign", F(2, 1, 4, 4), BOXES, ints(1, 0, 1), opset=10, **POOLED),
    S(
        "MaxRoiPool",
        F(2, 2, 4, 5),
        floats([1.3, 0.2, 0.1, 7.2, 5.9], [0.3, 4.1, -4.2, 14.1, 2.2]),
        pooled_shape=[2, 3],
        spatial_scale=0.5,
    ),
]

BLOCKS = [
    S("DepthToSpace", F(2, 8, 1, 2), blocksize=2),
    S("DepthToSpace", F(1, 8, 2, 3), blocksize=2, mode="CRD"),
    S("SpaceToDepth", F(1, 2, 4, 6), blocksize=2),
    S("SpaceToDepth", F(1, 2, 4, 2), blocksize=2, mode="CRD", opset=28),
    S("Col2Im", F(2, 4, 4), [3, 3], [2, 2]),
    S("Col2Im", F(1, 4, 6), ints(3, 4), ints(2, 1), pads=[1, 0, 0, 1], strides=[1, 2], dilations=[2, 1]),
    S("Col2Im", F(1, 4, 4), [2, 2, 3], [1, 2, 2]),
]

SAMPLES = [*PADDING, *RESIZING, *SAMPLING, *REGIONS, *BLOCKS]
