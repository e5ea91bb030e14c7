"""Moving a model, and its run, between PyTorch and Flax."""

from dualutils.port._link import Link, load
from dualutils.port._match import match
from dualutils.port._report import Finding, Report

__all__ = ["Finding", "Link", "Report", "load", "match"]
