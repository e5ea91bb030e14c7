"""For mypy alone: each backend module beside the protocol that it must satisfy."""

import dualutils_jax
import dualutils_jax.group
import dualutils_jax.probes
import dualutils_jax.seeding
import dualutils_jax.selfcheck
import dualutils_jax.storage
import dualutils_jax.vision
import dualutils_numpy
import dualutils_numpy.group
import dualutils_numpy.probes
import dualutils_numpy.seeding
import dualutils_numpy.storage
import dualutils_torch
import dualutils_torch.group
import dualutils_torch.objects
import dualutils_torch.pickles
import dualutils_torch.pretrained
import dualutils_torch.probes
import dualutils_torch.seeding
import dualutils_torch.selfcheck
import dualutils_torch.storage
import dualutils_torch.vision
from dualutils._core.probes import Probes, SelfCheck
from dualutils._core.processes import Group
from dualutils._core.protocol import Backend
from dualutils._core.storage import Pickles, Storage
from dualutils._core.transfers import Transfer
from dualutils.generative._networks._vision import Pretrained, Vision
from dualutils.run._parts import Objects
from dualutils.run._seeding import Seeding

backend: list[Backend] = [dualutils_numpy, dualutils_torch, dualutils_jax]
group: list[Group] = [dualutils_torch.group, dualutils_jax.group]
transfer: list[Transfer] = [dualutils_numpy.group, dualutils_torch.group, dualutils_jax.group]
probes: list[Probes] = [dualutils_numpy.probes, dualutils_torch.probes, dualutils_jax.probes]
seeding: list[Seeding] = [dualutils_numpy.seeding, dualutils_torch.seeding, dualutils_jax.seeding]
storage: list[Storage] = [dualutils_numpy.storage, dualutils_torch.storage, dualutils_jax.storage]
objects: list[Objects] = [dualutils_torch.objects]
pickles: list[Pickles] = [dualutils_torch.pickles]
vision: list[Vision] = [dualutils_torch.vision, dualutils_jax.vision]
pretrained: list[Pretrained] = [dualutils_torch.pretrained]
selfcheck: list[SelfCheck] = [dualutils_torch.selfcheck, dualutils_jax.selfcheck]
