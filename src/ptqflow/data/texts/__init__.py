"""Turn text files and conversations into token ids. Read `source.py` first."""
