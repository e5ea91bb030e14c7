"""What differs between the supported releases of JAX, and every use of its private modules.

A private name may vanish in any release, so each has a fallback.
"""

import contextlib
import functools
import importlib
import inspect
import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh

HAS_EXPLICIT_MESHES = all(hasattr(jax.sharding, x) for x in ("auto_axes", "use_abstract_mesh"))


def _private(module: str, path: str) -> Any:
    """The dotted attribute `path` of `module`, or None if this release lacks either."""
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        return None


_backends_are_initialized = _private("jax._src.xla_bridge", "backends_are_initialized")


def has_started() -> bool:
    """Whether JAX has started its devices; False if it cannot say. The public ways start them."""
    return _backends_are_initialized is not None and bool(_backends_are_initialized())


def varying_axes(x: Any) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which `x` may differ between devices."""
    kind: Any = jax.typeof(x)
    manual = getattr(kind, "manual_axis_type", None)
    return frozenset(kind.vma if manual is None else manual.varying)


def scan_counts(params: Mapping[str, Any], inputs: int) -> tuple[int, int]:
    """How many of a scan equation's inputs are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].update(list(range(inputs))).unpack()
    return len(list(constants)), len(list(carried))


def varying_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """`x`, marked as varying where `like` does. Not all of jax 0.6's functions see to that."""
    return x if hasattr(jax.lax, "pcast") else varying(x, varying_axes(like))


def varying(x: jax.Array, axes: frozenset[Any]) -> jax.Array:
    """`x`, marked as varying along these axes of an enclosing `shard_map`."""
    lax: Any = jax.lax
    mark = functools.partial(lax.pcast, to="varying") if hasattr(lax, "pcast") else lax.pvary
    missing = tuple(axes - varying_axes(x))
    return mark(x, missing) if missing else x


def count_mesh_devices(x: jax.Array) -> int:
    """How many devices may share `x`, or 0 if its type does not name a mesh."""
    mesh = jax.typeof(x).sharding.mesh
    sizes = [size for name, size in mesh.shape.items() if name not in mesh.manual_axes]
    return 0 if mesh.empty else math.prod(sizes)


def all_gather_invariant(x: jax.Array, axes: Any) -> jax.Array:
    """`lax.all_gather`, with a result that `shard_map` knows to be the same on every device."""
    if jax.__version_info__ >= (0, 10, 2):
        gather = functools.partial(lax.all_gather, to="invarying")
    else:
        gather = _private("jax._src.lax.parallel", "all_gather_invariant")
    gathered: jax.Array = gather(x, axes)
    return gathered


def use_mesh(mesh: Mesh) -> AbstractContextManager[Any]:
    """`with jax.set_mesh(mesh):`."""
    enter: Any = getattr(jax, "set_mesh", None) or getattr(jax.sharding, "use_mesh", None)
    context: AbstractContextManager[Any] = (enter or jax.sharding.set_mesh)(mesh)
    return context


def current_mesh() -> Mesh | None:
    """The mesh that is set, with its devices, or None. Not for use while tracing."""
    read = getattr(jax.sharding, "get_mesh", None) or _private("jax._src.mesh", "get_concrete_mesh")
    mesh: Mesh | None = read() if read else None
    return None if mesh is None or mesh.empty else mesh


def legacy_mesh_axes() -> tuple[str, ...]:
    """The axes of the deprecated `with mesh:`, which pjit uses."""
    return _private("jax._src.mesh", "thread_resources.env.physical_mesh.axis_names") or ()


def initialize(*arguments: Any, heartbeat: int, shutdown: int, **options: Any) -> None:
    """`jax.distributed.initialize`, with the two timeouts, in seconds, where they can be set."""
    known = inspect.signature(jax.distributed.initialize).parameters
    timeouts = {"heartbeat_timeout_seconds": heartbeat, "shutdown_timeout_seconds": shutdown}
    options |= {name: seconds for name, seconds in timeouts.items() if name in known}
    jax.distributed.initialize(*arguments, **options)


def coordinator() -> Any:
    """The client of the job's key-value store, or None."""
    return _private("jax._src.distributed", "global_state.client")


def keep_gloo_on(host: str) -> None:
    """Make gloo listen on `host`, not on the host name's address. There is no public setting."""
    implementation = _private("jax._src.config", "cpu_collectives_implementation.value")
    make_gloo = _private("jaxlib._jax", "make_gloo_tcp_collectives")
    make_client = _private("jax._src.xla_bridge", "make_cpu_client")
    register = _private("jax._src.xla_bridge", "register_backend_factory")
    if implementation == "gloo" and make_gloo and make_client and register:
        with contextlib.suppress(TypeError):  # Their signatures are private too.
            factory = functools.partial(make_client, make_gloo(coordinator(), hostname=host))
            register("cpu", factory, priority=0, fail_quietly=False)
