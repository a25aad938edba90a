"""Trying variants of a plan against tuning data."""
