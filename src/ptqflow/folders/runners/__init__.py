"""Run a folder's graphs together, as the user's library would, but always greedily.

Read `runner.py` first.
"""

from ptqflow.folders.runners.runner import Generated, Runner, runner_for

__all__ = ["Generated", "Runner", "runner_for"]
