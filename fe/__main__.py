"""`python -m fe` is the `fe` command."""

import sys

from fe.cli import main

if __name__ == "__main__":
    sys.exit(main())
