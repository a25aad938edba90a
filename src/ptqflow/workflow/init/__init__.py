"""Laying the pipeline down in the user's own folder."""
