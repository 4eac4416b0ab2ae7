"""`python -m abreast` is the `abreast` command."""

import sys

from abreast.cli import main

if __name__ == "__main__":
    sys.exit(main())
