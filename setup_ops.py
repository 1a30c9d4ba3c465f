"""Compiles the kernels ahead of time, as `python -m fd_attention build` does."""

import sys

from fd_attention.__main__ import main

if __name__ == "__main__":
    sys.exit(main(["build", *sys.argv[1:]]))
