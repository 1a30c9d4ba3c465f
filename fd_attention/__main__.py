"""Test an installation of fd_attention, compile kernels ahead of time, or time a shape."""

import argparse
import sys
from collections.abc import Sequence

from fd_attention.commands import bench, build, check
from fd_attention.runtime.toolchain import BuildError


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for a failure. Bad arguments exit with 2."""
    parser = argparse.ArgumentParser(prog="python -m fd_attention", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    modules = {"check": check, "build": build, "bench": bench}
    for name, module in modules.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    try:
        return int(modules[args.command].run(args))
    except (ValueError, MemoryError, BuildError) as error:
        parser.exit(
            2 if isinstance(error, ValueError) else 1, f"{parser.prog} {args.command}: error: {error}\n"
        )


if __name__ == "__main__":
    sys.exit(main())
