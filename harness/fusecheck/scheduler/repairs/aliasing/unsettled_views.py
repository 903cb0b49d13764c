"""A reshape keeps the strides that its buffer had before Inductor chose others.

Defect: `x.transpose(1, 2).sum(-1).reshape(-1, channels)` silently reads the wrong elements, and can
read past its buffer.

Cause: a reshape that needs no copy is worked out from its buffer's strides, without settling them.
They are chosen afterwards, or padded, and the view is not told.

Fix: settle a buffer's strides when a view is made from them.

Safe because: the buffer gets the strides that the view was computed for. Where stock is right, it
ends up with those anyway.

Upstream: pytorch#192575.
"""

from typing import Any

from torch._inductor import ir

from ...failures import fired


def settle_strides(view: Any) -> Any:
    if not isinstance(view, ir.ReinterpretView):
        return view
    buffer = view.data
    while isinstance(buffer, ir.MutableBox):
        buffer = buffer.data
    if isinstance(layout := getattr(buffer, "layout", None), ir.FlexibleLayout):
        fired(__name__)
        buffer.freeze_layout_with_exact_strides(layout.stride, allow_padding=False)
    return view
