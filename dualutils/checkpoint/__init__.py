"""Checkpoints that load on any backend, survive a crash, and never run code."""

from dualutils.checkpoint._loading import load, load_per_process, load_torch, open_parts
from dualutils.checkpoint._manager import Entry, Manager
from dualutils.checkpoint._saving import save

__all__ = ["Entry", "Manager", "load", "load_per_process", "load_torch", "open_parts", "save"]
