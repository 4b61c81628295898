"""`python -m lihr_utils.cli`, which is the `lihr` command."""

import sys

from lihr_utils.cli import main

if __name__ == "__main__":
    sys.exit(main())
