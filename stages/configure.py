"""Check the settings, and write down what each stage depends on, for DVC to compare."""

from pathlib import Path

from ptqflow import stages

if __name__ == "__main__":
    stages.configure(Path(__file__).absolute().parent.parent)
