"""Compiles the kernels ahead of time. See `python setup_ops.py --help` and docs/building.md."""

import sys

from fd_attention.runtime.precompile import main

if __name__ == "__main__":
    sys.exit(main())
