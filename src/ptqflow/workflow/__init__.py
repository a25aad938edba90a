"""The DVC pipeline: configuration, stages, their store and MLflow."""
