"""From arrays to one run of a model: names, types, batches, and the inputs that data lacks."""
