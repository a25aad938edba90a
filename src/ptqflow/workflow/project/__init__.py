"""Create a project from the installed templates (`init.py`), or refresh one (`upgrade.py`)."""
