"""Python runs this first in every process that a test starts, and conftest.py runs it too.

The frameworks' imports make millions of lasting objects. By default the collector walks them all
again and again, and once more at exit, which takes a good part of a short process's time.
"""

import atexit
import gc

gc.set_threshold(100_000, 20, 100)
atexit.register(gc.freeze)
