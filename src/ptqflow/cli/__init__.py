"""The `ptqflow` command."""

from ptqflow.cli.commands import main

__all__ = ["main"]
