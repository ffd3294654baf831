"""The `samebits` command. Each subcommand is a module with `add_arguments` and `run`.

They import PyTorch and the other heavy packages inside `run`, so that `--help` and `info` start at once.
"""

import argparse
from collections.abc import Sequence

import samebits as sb
from samebits.cli import bench, check, demo, info, precompile
from samebits.cli.terminal import console

_COMMANDS = {"info": info, "demo": demo, "check": check, "bench": bench, "precompile": precompile}
_OPTIONAL_PACKAGES = ("torch", "transformers", "matplotlib")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="samebits", description="LLM kernels that give the same bits every time.")
    parser.add_argument("--version", action="version", version=f"samebits {sb.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        status: int = _COMMANDS[args.command].run(args)
    except KeyboardInterrupt:
        return 130
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in _OPTIONAL_PACKAGES:
            raise
        extra = "bench" if args.command == "bench" else "hf"
        return _fail(args.command, f"{package} is not installed; install samebits with its extra, samebits[{extra}]")
    except (ValueError, TypeError, OSError, RuntimeError) as error:
        return _fail(args.command, str(error))
    return status


def _fail(command: str, message: str) -> int:
    console(stderr=True).print(f"samebits {command}: {' '.join(message.split())}", style="red", soft_wrap=True)
    return 1
