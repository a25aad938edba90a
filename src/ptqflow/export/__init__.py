"""The files to ship."""
