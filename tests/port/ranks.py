"""What each process of a JAX job does with a link."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import dualutils as du


def there_and_back(_, link_file, source, target):
    link, mesh = du.port.load(link_file), Mesh(np.array(jax.devices()), ["model"])

    def split(x):
        sharding = NamedSharding(mesh, PartitionSpec(*[None] * (x.ndim - 1), "model"))
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    weights = link.to_flax(source, jax.tree.map(split, link.to_flax(source)))
    link.to_torch(weights, target)
    return weights["table"].addressable_data(0).shape, sorted(p.name for p in target.iterdir())
