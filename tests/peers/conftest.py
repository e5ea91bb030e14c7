"""Comparisons with packages that need environments of their own. `run.sh` alone asks for them."""

import os

_ON_TRANSFORMERS_4 = ["published.py", "test_port.py"]

collect_ignore_glob = {
    "": ["*.py"],
    "port": ["test_gan_*.py"],
}.get(os.environ.get("DUALUTILS_TEST_PEERS", ""), _ON_TRANSFORMERS_4)
