"""The `samebits` command. Each subcommand is a module with `add_arguments` and `run`.

They import PyTorch and the other heavy packages inside `run`, so that `--help` and `info` start at once.
"""

import argparse
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import samebits as sb
from samebits.cli import bench, check, demo, info, precompile, verify
from samebits.cli.terminal import console, printable

_COMMANDS = {"info": info, "demo": demo, "check": check, "verify": verify, "bench": bench, "precompile": precompile}
_OPTIONAL_PACKAGES = ("torch", "transformers", "matplotlib")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="samebits", description="LLM kernels that give the same bits every time.")
    parser.add_argument("--version", action="version", version=f"samebits {sb.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in _COMMANDS.items():
        command.add_arguments(commands.add_parser(name, help=command.__doc__, description=command.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status: int = _COMMANDS[args.command].run(args)
    except KeyboardInterrupt:
        return 130
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in _OPTIONAL_PACKAGES:
            return _fail(args.command, str(error))
        extra = "bench" if args.command == "bench" else "hf"
        return _fail(args.command, f"{package} is not installed; install samebits with its extra, samebits[{extra}]")
    except (ValueError, TypeError, OSError, RuntimeError) as error:
        return _fail(args.command, str(error))
    except Exception as error:  # such a message, a KeyError's for one, may say little without its type
        return _fail(args.command, f"{type(error).__name__}: {error}")
    return status


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    console(stderr=True).print(f"{category.__name__}: {message}", style="yellow", soft_wrap=True)


def _fail(command: str, message: str) -> int:
    console(stderr=True).print(f"samebits {command}: {' '.join(message.split())}", style="red", soft_wrap=True)
    return getattr(_COMMANDS[command], "ERROR_STATUS", 1)
