"""Class labels as the originals take them: compared with `==`, and so of any real dtype."""

import dualutils as du
from dualutils._core.backends import backend_of, is_array
from dualutils._core.types import Array


def as_class_ids(name: str, labels: Array) -> Array:
    """Float and boolean labels as integers. One that is no whole number is no class."""
    if labels is None:
        return None
    with du.use_backend("numpy"):
        array = labels if is_array(labels) else du.asarray(labels)
    backend = backend_of(array)
    if backend.kind(array) == "bool":
        return backend.as_index(array)
    if backend.kind(array) != "float":
        return labels
    xp, array = backend.xp, backend.widen(backend.stop_gradient(array))
    whole = (array == xp.floor(array)) & (xp.abs(array) < 2.0**31)
    if (seen := backend.peek(whole)) is not None and not seen.all():
        found = du.to_numpy(array)[~seen][0]
        raise ValueError(f"{name} must hold the numbers of classes, got {found:g}")
    return backend.as_index(xp.where(whole, array, -1.0))
