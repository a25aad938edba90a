"""Pictures: decoding, resizing, and a recipe applied to them."""
