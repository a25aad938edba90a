"""Texts: their files, and their tokens."""
