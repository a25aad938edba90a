"""From what a user names to labelled samples: sources, splits and the reader."""
