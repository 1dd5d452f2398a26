"""`python -m foreach_backend`."""

import argparse
import sys

from .commands import installation, selfcheck


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m foreach_backend")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("build", help="build the native runtime into the cache, and run the probes")
    commands.add_parser("info", help="show versions, devices, features and the cache")
    check = commands.add_parser("check", help="compare fused kernels with eager PyTorch on this machine")
    check.add_argument("--device", type=selfcheck.parse_device, help="cpu, cuda or cuda:N (default: every device)")
    args = parser.parse_args()
    if args.command == "info":
        installation.info()
        return 0
    return 0 if (installation.build() if args.command == "build" else selfcheck.check(args.device)) else 1


if __name__ == "__main__":
    sys.exit(main())
