"""What a model says about itself: in its metadata, and in the files that its library saves."""
