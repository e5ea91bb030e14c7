"""Training through wrong labels with `DataParameters.for_run`, and finding them with `LabelAudit`.

`DataParameters` itself learns a softmax temperature for each class and each training sample, as in
Saxena, Tuzel and DeCoste, "Data Parameters: A New Family of Parameters for Learning a
Differentiable Curriculum", NeurIPS 2019.
"""

import sys as _sys

from dualutils.curriculum._audit import AuditState, LabelAudit
from dualutils.curriculum._base import Curriculum
from dualutils.curriculum._parameters import DataParameters
from dualutils.curriculum._run import RunParameters
from dualutils.curriculum._selection import RunState
from dualutils.curriculum._temperatures import CurriculumState

# Pickles name the module that defined a class.
_sys.modules[f"{__name__}._formulas"] = _sys.modules[__name__]

__all__ = [
    "AuditState",
    "Curriculum",
    "CurriculumState",
    "DataParameters",
    "LabelAudit",
    "RunParameters",
    "RunState",
]
