"""Image operators over many attribute values, and at their kinks."""

import numpy as np
import onnxruntime
import pytest

import ortbridge
from tests.models import parse, randn, run, session
from tests.special import IS_OLD_RUNTIME

from .harness import Const, F, S, check_model, gradients

TRANSFORMATIONS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
CASES = [pytest.param(range(40), id="few"), pytest.param(range(40, 1500), id="many", marks=pytest.mark.slow)]


def pick(rng, *options):
    return options[rng.integers(len(options))]


def random_resize(rng):
    mode = pick(rng, "nearest", "linear", "cubic")
    rank, axes = pick(rng, (2, [0, 1]), (4, [2, 3]), (4, [2, 3]), (4, [1, 2]), (3, [0, 1, 2]), (5, [2, 3, 4]))
    x = randn(*rng.integers(1, 8, rank).tolist())
    attrs = {"mode": mode, "coordinate_transformation_mode": pick(rng, *TRANSFORMATIONS)}
    if mode == "nearest":
        attrs["nearest_mode"] = pick(rng, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    else:
        attrs["antialias"] = pick(rng, 0, 0, 1)
        attrs["exclude_outside"] = pick(rng, 0, 1) if mode == "cubic" or attrs["antialias"] else 0
        attrs["cubic_coeff_a"] = pick(rng, -0.75, -0.5)
    listed = pick(rng, range(rank), axes, axes[::-1])
    if isinstance(listed, list):
        attrs["axes"] = listed
    given = pick(rng, Const, Const, np.asarray)
    roi = scales = sizes = None
    if attrs["coordinate_transformation_mode"] == "tf_crop_and_resize":
        bounds = [(rng.uniform(-0.3, 0.4), rng.uniform(0.6, 1.3)) if axis in axes else (0, 1) for axis in listed]
        roi = Const(np.array(bounds, np.float32).T.ravel())
    if rng.random() < 0.5:
        options = pick(rng, (1, 2, 3), (0.4, 0.5, 0.75, 1, 1.1, 1.5, 2, 7 / 3))
        scales = Const(np.array([pick(rng, *options) if axis in axes else 1 for axis in listed], np.float32))
    else:
        sizes = given(np.array([rng.integers(1, 11) if axis in axes else x.shape[axis] for axis in listed]))
        if "axes" in attrs:
            attrs["keep_aspect_ratio_policy"] = pick(rng, "stretch", "not_larger", "not_smaller")
    return S("Resize", x, roi, scales, sizes, opset=19, **attrs)


def random_pad(rng):
    x = randn(*rng.integers(4, 7, rng.integers(1, 4)).tolist())
    pads = [pick(rng, 0, 0, 1, 2, -1) for _ in range(2 * x.ndim)]
    return S("Pad", x, pick(rng, list, np.array)(pads), mode=pick(rng, "constant", "edge", "reflect", "wrap"), opset=19)


def random_grid_sample(rng):
    n = pick(rng, 2, 2, 3)
    # Eighths fall on pixels, borders and rounding ties.
    grid = pick(rng, rng.uniform(-4, 4, (2, *[3] * n, n)), rng.integers(-20, 20, (2, *[3] * n, n)) / 8)
    return S(
        "GridSample",
        randn(2, 2, *rng.integers(2, 6, n).tolist()),
        Const(grid.astype(np.float32)),
        mode=pick(rng, "linear", "nearest", "cubic"),
        padding_mode=pick(rng, "zeros", "border", "reflection"),
        align_corners=pick(rng, 0, 1),
        opset=20,
    )


def random_regions(rng):
    x, regions = randn(2, 2, *rng.integers(1, 8, 2).tolist()), pick(rng, 1, 4)
    corner = rng.integers(-6, 12, (regions, 2)) / 2
    boxes = np.hstack([corner, corner + rng.integers(0, 14, (regions, 2)) / 2]).astype(np.float32)
    images, bins, scale = rng.integers(0, 2, regions), rng.integers(1, 4, 2).tolist(), pick(rng, 1.0, 0.5)
    if rng.random() < 0.3:
        rois = np.column_stack([images, boxes]).astype(np.float32)
        return S("MaxRoiPool", x, Const(rois), pooled_shape=bins, spatial_scale=scale)
    return S(
        "RoiAlign",
        *(x, Const(boxes), images),
        mode=pick(rng, "avg", "avg", "max"),
        coordinate_transformation_mode=pick(rng, "half_pixel", "output_half_pixel"),
        output_height=bins[0],
        output_width=bins[1],
        sampling_ratio=pick(rng, 0, 0, 1, 2),
        spatial_scale=scale,
    )


@pytest.mark.parametrize("seeds", CASES)
@pytest.mark.parametrize("draw", [random_resize, random_pad, random_grid_sample, random_regions])
def test_the_gradient_is_the_adjoint_of_the_runtimes_operator(draw, seeds):
    """These are linear in the image, or piecewise so, which makes <g, f(x)> equal <gradient, x>."""
    checked, wrong = 0, []
    for seed in seeds:
        sample = draw(np.random.default_rng(seed))
        model, feeds = sample.model(dynamic=seed % 2 == 0)
        try:
            (y,) = run(model, feeds)
        except Exception:
            continue  # the runtime lacks this combination
        if IS_OLD_RUNTIME and not y.size:
            continue  # it cannot sum over nothing
        try:
            (g,), (gradient,), *_ = gradients(model, feeds, [y])
        except ortbridge.UnsupportedOperatorError as error:
            assert "the runtime's" in str(error)
            continue
        checked += 1
        if not np.isclose((gradient * feeds["x0"]).sum(), (g * y).sum(), rtol=1e-4, atol=2e-4):
            wrong.append((seed, sample.op_type, feeds["x0"].shape, y.shape, sample.inputs[1:], sample.attrs))
    assert not wrong, "\n".join(map(str, wrong))
    assert checked > len(seeds) // 2


def test_resize_has_the_runtimes_output_size():
    scales = np.array([k / n for n in (3, 7, 10, 11) for k in range(n // 2, 2 * n)], np.float32)
    for size in (10, 21, 110):
        text = f"g (float[{size}] x) => (" + ", ".join(f"int64[1] n{i}, float[?] y{i}" for i in range(len(scales)))
        text += ") {" + " ".join(f'y{i} = Resize(x, "", s{i}) n{i} = Shape(y{i})' for i in range(len(scales))) + "}"
        model = parse(text, **{f"s{i}": scale[None] for i, scale in enumerate(scales)})
        feeds = {"x": randn(size)}
        expected = run(model, feeds)
        found = run(ortbridge.gradient_model(model, of="y0"), feeds | {"y0_grad": expected[1]})
        assert [int(n[0]) for n in found[:-1:2]] == [len(y) for y in expected[1::2]]


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_one_resize_gradient_serves_every_size(mode):
    """Sizes computed from the input's, as torch exports them."""
    import torch

    transformation = "asymmetric" if mode == "nearest" else "half_pixel"
    model = parse(
        f"""g (float[N, 2, H, W] x) => (float[N, 2, 6, 10] y) {{
            outer = Shape<end = 2>(x)
            sizes = Concat<axis = 0>(outer, inner)
            y = Resize<mode = "{mode}", nearest_mode = "floor",
                coordinate_transformation_mode = "{transformation}">(x, "", "", sizes)
        }}""",
        inner=np.array([6, 10]),
    )
    derived = session(ortbridge.gradient_model(model))
    for shape in [(1, 2, 3, 5), (3, 2, 8, 4), (2, 2, 6, 10)]:
        x, g = torch.tensor(randn(*shape), requires_grad=True), randn(shape[0], 2, 6, 10)
        torch.nn.functional.interpolate(x, (6, 10), mode=mode.replace("linear", "bilinear")).backward(torch.tensor(g))
        np.testing.assert_allclose(derived.run(None, {"x": randn(*shape), "y_grad": g})[1], x.grad, atol=1e-5)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_grid_sample_follows_torch_on_pixels_and_borders(mode, padding, align_corners):
    import torch

    steps = np.arange(-26, 27, dtype=np.float32) / 8
    grid = np.stack([steps, np.roll(steps, 5)], axis=-1)[None, None]
    x = F(1, 2, 4 + align_corners, 4 + align_corners)
    sample = S("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=align_corners, opset=20)
    check_model(
        *sample.model(),
        tolerance=1e-4,
        reference=lambda x, grid: torch.nn.functional.grid_sample(x, grid, "bi" + mode, padding, bool(align_corners)),
    )


@pytest.mark.parametrize(
    "sample",
    [
        S("RoiAlign", F(1, 2, 3, 3), F(0, 4), np.zeros(0, np.int64)),
        S("MaxRoiPool", F(1, 2, 3, 3), F(0, 5), pooled_shape=[2, 2]),
        S("Resize", F(0, 2, 3, 3), None, Const(np.array([1, 1, 2, 2], np.float32))),
        S("Resize", F(0, 2, 3, 3), None, Const(np.array([1, 1, 1.5, 2], np.float32))),
        S("Resize", F(0, 2, 3, 3), None, Const(np.array([1, 1, 2, 2], np.float32)), mode="linear"),
        S("GridSample", F(0, 2, 3, 3), F(0, 2, 2, 2), opset=20),
        S("Pad", F(0, 2, 3), [0, 0, 1, 0, 0, 1], mode="reflect"),
    ],
    ids=lambda sample: sample.op_type,
)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.skipif(IS_OLD_RUNTIME, reason="it cannot multiply or reduce empty tensors")
def test_no_regions_or_no_images(sample, dynamic):
    if sample.attrs.get("mode") == "linear" and onnxruntime.__version__.startswith("1.31."):
        pytest.skip("it cannot multiply a matrix by an empty batch")
    check_model(*sample.model(dynamic))


def test_a_module_resizes_an_empty_batch_on_every_runtime():
    import torch

    text = """g (float[N, 2, 3, 3] x) => (float[] y) <float[4] s = {1, 1, 2, 2}> {
        p = Mul(x, w)  y = Resize <mode = "linear"> (p, "", s)
    }"""
    module, x = ortbridge.OnnxModule(parse(text, w=randn(2, 3, 3))), torch.zeros(0, 2, 3, 3, requires_grad=True)
    module(x).sum().backward()
    assert x.grad.shape == x.shape
    assert module.weights["w"].grad.equal(torch.zeros(2, 3, 3))
