"""What a model is for. Each task has its label reader, decoder, metrics and pictures."""
