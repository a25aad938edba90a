"""Exact rewrites that move range out of activations and into weights."""
