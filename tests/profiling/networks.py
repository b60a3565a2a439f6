"""Models for the profiler's tests."""

from tests.models import parse, randn

AWKWARD_NAMES = ["=1+1", "$x^{$", 'say "hi"', "a\\nb\\", "\x1b[31mred\nline", "<b>&amp;</b>", "@SUM(A1)", "_é"]


def named(model, *names):
    for node, name in zip(model.graph.node, names, strict=True):
        node.name = name
    return model


def mlp():
    text = "g (float[N, 4] X) => (float[N, 1] Y) { h = MatMul(X, w1) b = Add(h, b1) a = Tanh(b) Y = MatMul(a, w2) }"
    return named(parse(text, w1=randn(4, 8), b1=randn(8), w2=randn(8, 1)), "first", "bias", "tanh", "last")


def with_heavy_node():
    """`heavy` does 768 times the arithmetic of the products around it."""
    text = "g (float[N, 1] X) => (float[N, 1] Y) { a = MatMul(X, w1) b = MatMul(a, w2) Y = MatMul(b, w3) }"
    weights = {"w1": randn(1, 768), "w2": randn(768, 768) / 768, "w3": randn(768, 1) / 768}
    return named(parse(text, **weights), "widen", "heavy", "narrow")


def awkwardly_named():
    steps = " ".join(f"t{i + 1} = Tanh(t{i})" for i in range(len(AWKWARD_NAMES) - 1))
    model = parse(
        f"g (float[N, 4] X) => (float[N, 4] t{len(AWKWARD_NAMES) - 1}) {{ t0 = MatMul(X, w) {steps} }}", w=randn(4, 4)
    )
    model.graph.initializer[0].name = model.graph.node[0].input[1] = "=w\x1b[2J"
    return named(model, *AWKWARD_NAMES)


def recurrence():
    model = parse(
        """g (float[5, 2, 8] X, float[2, 8] start) => (float[2, 8] Y) {
            Y = Scan<num_scan_inputs=1, body=step (float[2, 8] h, float[2, 8] x) => (float[2, 8] next) {
                mixed = MatMul(h, w)
                total = Add(mixed, x)
                next = Tanh(total)
            }>(start, X)
        }""",
        w=randn(8, 8),
    )
    body = next(attribute.g for attribute in model.graph.node[0].attribute if attribute.name == "body")
    for node, name in zip(body.node, ["mix", "add", "squash"], strict=True):
        node.name = name
    return named(model, "loop")
