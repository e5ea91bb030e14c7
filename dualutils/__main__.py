"""`python -m dualutils`."""

import sys

from dualutils._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
