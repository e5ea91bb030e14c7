"""Drop-in replacements for the `utils.py` files of five research projects.

Replace `import utils` with, for example, `from dualutils.compat import vir as utils`. Importing a
module loads no framework. Array functions and meters take torch tensors and JAX arrays alike.
As the originals do, each module also gives `np` and `os`, and where torch is installed `torch`,
`nn`, `F` and `dist`.
"""

from dualutils.compat import data_parameters, deepfake, get, lfvit, vir

__all__ = ["data_parameters", "deepfake", "get", "lfvit", "vir"]
