"""A small torch run with all that an exact resume must carry, in any number of processes."""

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import dualutils as du
from dualutils.torch import CurriculumLoss, ModelEMA


class Run:
    def __init__(self, seed, ema, curriculum):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
        several = du.distributed.world_size() > 1
        self.model = nn.parallel.DistributedDataParallel(model) if several else model
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
        schedule = du.run.step_schedule(1, [2, 5])
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, schedule)
        self.ema, self.criterion = ModelEMA(model, ema), CurriculumLoss(curriculum, across="data")

    def step(self, features, labels, indices):
        self.optimizer.zero_grad()
        self.criterion(self.model(torch.from_numpy(features)), labels, indices).backward()
        self.optimizer.step()
        self.scheduler.step()
        self.ema.update(self.model)

    def tree(self):
        return {name: part.state_dict() for name, part in vars(self).items()}

    def restore(self, path):
        for name, state in du.checkpoint.load(path).items():
            getattr(self, name).load_state_dict(state)

    def snapshot(self):
        self.ema.sync_buffers()  # A file holds the main process's statistics.
        return du.convert(self.tree(), "numpy")


def shard(values):
    mesh = init_device_mesh("cpu", (du.distributed.world_size(),))
    return distribute_tensor(torch.tensor(values), mesh, [Shard(0)])


def local_part(array):
    return array.to_local().numpy()


def through_own_format(folder, state, fresh):
    dcp.save(state._asdict(), checkpoint_id=folder)
    dcp.load(fresh._asdict(), checkpoint_id=folder)
    return fresh
