"""Errors, options, files and threads: what every other package stands on."""
