"""Training through wrong labels with `DataParameters`, and finding them with `LabelAudit`.

Data parameters are a learned softmax temperature for each class and each training sample. Samples
that the model cannot fit learn a high one, and so fade out of the gradient. From Saxena, Tuzel and
DeCoste, "Data Parameters: A New Family of Parameters for Learning a Differentiable Curriculum",
NeurIPS 2019.
"""

from dualutils.curriculum._audit import AuditState, LabelAudit
from dualutils.curriculum._formulas import CurriculumState, RunState
from dualutils.curriculum._parameters import DataParameters, RunParameters

__all__ = [
    "AuditState",
    "CurriculumState",
    "DataParameters",
    "LabelAudit",
    "RunParameters",
    "RunState",
]
