"""The `ptqflow` command. `commands.py` defines every subcommand and flag."""

from ptqflow.cli.commands import main

__all__ = ["main"]
