"""`python -m foreach_backend`."""

import argparse
import sys


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m foreach_backend")
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="run a script with each of its optimizers fused")
    run.add_argument("--independent", action="store_true", help="promise that each treats like parameters alike")
    run.add_argument("--compare", action="store_true", help="compare each with its plain step once, early on")
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    run.add_argument("script", help="a file, or the name of a module")
    run.add_argument("arguments", nargs="*", default=[], metavar="ARG", help="passed to the script")
    commands.add_parser("build", help="build the native runtime into the cache, and run the probes")
    commands.add_parser("info", help="show versions, devices, features and the cache")
    check = commands.add_parser("check", help="compare fused kernels with eager PyTorch on this machine")
    check.add_argument("--device", type=_parse_device, help="cpu, cuda or cuda:N (default: every device)")
    words = sys.argv[1:]
    # All that follows the script is its own, whatever it looks like.
    ends = (at + 1 for at, word in enumerate(words) if at and words[0] == "run" and not word.startswith("-"))
    args = parser.parse_args(words[: (end := next(ends, len(words)))])
    if args.command == "run":
        from .commands import script

        return script.run(["-m"] * args.is_module + [args.script, *words[end:]], args.independent, args.compare)
    from .commands import installation, selfcheck  # they import Dynamo

    if args.command == "info":
        installation.info()
        return 0
    return 0 if (installation.build() if args.command == "build" else selfcheck.check(args.device)) else 1


def _parse_device(text: str) -> object:
    from .commands import selfcheck

    return selfcheck.parse_device(text)


if __name__ == "__main__":
    sys.exit(main())
