"""`python -m gpulsq`."""

import sys

from gpulsq.cli import main

if __name__ == "__main__":
    sys.exit(main())
