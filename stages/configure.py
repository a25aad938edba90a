"""Check the settings, and write down what each stage depends on, for DVC to compare."""

from pathlib import Path

from ptqflow.workflow.launch import launch
from ptqflow.workflow.stages import write_settings

if __name__ == "__main__":
    launch(write_settings, Path(__file__).absolute().parent.parent)
