"""The geometry of convolutions and pools, as the runtime computes it. Sizes may be ints or values."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from .builder import op
from .graph import Value

SAME = ("SAME_UPPER", "SAME_LOWER")


def all_ints(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def _at_least_zero(size: Any) -> Any:
    return op.Max(size, 0) if isinstance(size, Value) else max(size, 0)


@dataclass(frozen=True)
class Window:
    """Along each axis, tap `k` of output `o` reads the input at `o * stride + k * dilation - head`."""

    kernel: Sequence[Any]
    strides: Sequence[int]
    dilations: Sequence[int]
    heads: Sequence[Any]
    tails: Sequence[Any]

    @classmethod
    def explicit(
        cls,
        kernel: Sequence[Any],
        *,
        strides: Sequence[int] | None = None,
        dilations: Sequence[int] | None = None,
        pads: Sequence[int] | None = None,
        auto_pad: str = "NOTSET",
        **_: Any,
    ) -> Window:
        """From a node's attributes, leaving out any padding that depends on the input's size."""
        rank = len(kernel)
        pads = list(pads) if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
        return cls(list(kernel), list(strides or [1] * rank), list(dilations or [1] * rank), pads[:rank], pads[rank:])

    @classmethod
    def sliding(cls, sizes: Sequence[Any], kernel: Sequence[Any], **attrs: Any) -> Window:
        """The window of a Conv or a pool over an input with these spatial sizes."""
        window = cls.explicit(kernel, **attrs)
        if attrs.get("auto_pad") not in SAME:
            return window
        totals = []
        # The runtime's pools ignore dilation here, and its Conv refuses it.
        for size, taps, stride in zip(sizes, kernel, window.strides, strict=True):
            total = taps - 1 if stride == 1 else taps - 1 - (size + (stride - 1)) % stride
            lowest = total if all_ints(total) else (taps if all_ints(taps) else 1) - stride
            if lowest < -1:
                raise NotImplementedError(
                    "runtimes disagree on where SAME padding puts a window that is much shorter than its stride; "
                    "give explicit pads"
                )
            totals.append(_at_least_zero(total))
        return window._padded(totals, attrs["auto_pad"])

    @classmethod
    def transposed(cls, sizes: Sequence[Any], kernel: Sequence[Any], **attrs: Any) -> Window:
        """The window of the Conv whose transpose is a ConvTranspose of an input with these spatial sizes."""
        window = cls.explicit(kernel, **attrs)
        extras = attrs.get("output_padding") or [0] * len(kernel)
        if wanted := attrs.get("output_shape"):
            parts = zip(window.covered(sizes), extras, wanted[-len(kernel) :], strict=True)
            totals = [covered + (extra - size) for covered, extra, size in parts]
        elif attrs.get("auto_pad") in SAME:
            parts = zip(window.spans, extras, window.strides, strict=True)
            totals = [span + (extra - stride) for span, extra, stride in parts]
        else:
            return window
        return window._padded([_at_least_zero(total) for total in totals], attrs.get("auto_pad"))

    def _padded(self, totals: Sequence[Any], auto_pad: str | None) -> Window:
        less = [total // 2 for total in totals]
        more = [total - half for total, half in zip(totals, less, strict=True)]
        heads, tails = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
        return replace(self, heads=heads, tails=tails)

    @property
    def pads(self) -> list[Any]:
        return [*self.heads, *self.tails]

    @property
    def spans(self) -> list[Any]:
        pairs = zip(self.kernel, self.dilations, strict=True)
        return [taps if dilation == 1 else (taps - 1) * dilation + 1 for taps, dilation in pairs]

    def covered(self, counts: Sequence[Any]) -> list[Any]:
        """The length from the start of the first of so many windows to the end of the last."""
        return [(n - 1) * stride + span for n, stride, span in zip(counts, self.strides, self.spans, strict=True)]

    def overhangs(self, sizes: Sequence[int], counts: Sequence[int]) -> list[int]:
        """How far the last window reaches past the input; negative if it stops short."""
        return [end - head - size for end, head, size in zip(self.covered(counts), self.heads, sizes, strict=True)]

    def attributes(self) -> dict[str, Any]:
        return {"strides": list(self.strides), "dilations": list(self.dilations), "pads": self.pads}
