"""Scripts that run in the environment `libraries`. Each has a function `write(folder)`."""
