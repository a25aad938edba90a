"""Graph rewrites and scale adjustments for Qualcomm's HTP. `targets/qnn.py` calls them."""
