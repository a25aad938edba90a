"""Folders, text files and tables."""
