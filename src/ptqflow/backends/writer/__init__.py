"""Writing a plan into a graph. Nothing is decided here."""
