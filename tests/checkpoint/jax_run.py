"""A small NNX run with everything that an exact resume has to carry, in any number of processes.

The kernels, their moments and their averages are sharded over all devices.
"""

import functools

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import dualutils as du
from dualutils.flax import CurriculumLoss, ModelEMA
from support.versions import nnx_update

OPTIMIZER = optax.adamw(du.run.step_schedule(0.05, [2, 5]))


def _sharding(*axes):
    mesh = jax.make_mesh((jax.device_count(),), ("data",), axis_types=(AxisType.Auto,))
    return NamedSharding(mesh, P(*axes))


def _spread(x):
    return jax.lax.with_sharding_constraint(x, _sharding("data") if x.ndim == 2 else _sharding())


def _build(seed, ema, curriculum):
    rngs = nnx.Rngs(jax.random.key(seed))
    layers = nnx.Linear(4, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.Linear(8, 4, rngs=rngs))
    optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
    return model, optimizer, ModelEMA(model, ema), CurriculumLoss(curriculum)


@functools.cache
def _compile(*settings):
    graph = nnx.graphdef(nnx.eval_shape(lambda: _build(0, *settings)))

    def step(state, features, labels, indices):
        model, optimizer, ema, criterion = parts = nnx.merge(graph, state)
        gradients = nnx.grad(lambda m, c: c(m(features), labels, indices))(model, criterion)
        nnx_update(optimizer, model, gradients)
        ema.update(model)
        return jax.tree.map(_spread, nnx.state(parts))

    start = jax.jit(lambda seed: jax.tree.map(_spread, nnx.state(_build(seed, *settings))))
    return start, jax.jit(step, donate_argnums=0)


class Run:
    def __init__(self, seed, ema, curriculum):
        start, self._step = _compile(ema, curriculum)
        self.state = start(seed)

    def step(self, *batch):
        batch = tuple(jax.make_array_from_process_local_data(_sharding("data"), x) for x in batch)
        self.state = self._step(self.state, *batch)

    def tree(self):
        return self.state

    def restore(self, path):
        self.state = du.checkpoint.load(path, like=self.state)

    def snapshot(self):
        def read(x):
            is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
            return local_part(jax.random.key_data(x) if is_key else x)

        return [read(x) for x in jax.tree.leaves(self.state)]


def shard(values):
    return jax.make_array_from_callback(values.shape, _sharding("data"), values.__getitem__)


def local_part(array):
    return np.concatenate([np.atleast_1d(part.data) for part in array.addressable_shards])


def through_own_format(folder, state, fresh):
    # Orbax takes only global arrays in a job of several processes.
    state, fresh = jax.jit(lambda *states: jax.tree.map(_spread, states))(state, fresh)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder, fresh)
