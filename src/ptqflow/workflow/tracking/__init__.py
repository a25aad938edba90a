"""Copy finished results to MLflow. A failure here gives a warning, and never loses a result.

Read `publish.py` for what is logged, and `tracker.py` for the calls to MLflow.
"""
