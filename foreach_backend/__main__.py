"""`python -m foreach_backend check`."""

import argparse
import sys

from .selfcheck import check, parse_device


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m foreach_backend")
    command = parser.add_subparsers(dest="command", required=True).add_parser(
        "check", help="compare fused kernels with eager PyTorch on this machine"
    )
    command.add_argument("--device", type=parse_device, help="cpu, cuda or cuda:N (default: every device)")
    return 0 if check(parser.parse_args().device) else 1


if __name__ == "__main__":
    sys.exit(main())
