"""Where the stage scripts of release 0.1.0 find these names."""

from ptqflow.data.facts import DataFacts
from ptqflow.datasets.splits import DataOptions, choose_entries, open_tuning, store_splits

__all__ = ["DataFacts", "DataOptions", "choose_entries", "open_tuning", "store_splits"]
