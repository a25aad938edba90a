"""The reproducible pipeline around the quantizer, built on DVC, Hydra and MLflow.

A project's params.yaml goes in, and a report and an exported model come out. Read `config.py`
first, and then `stages/steps.py`.

- `project`: `ptqflow init` and `ptqflow upgrade`
- `stages`: what each stage does, and how a stage script runs
- `tracking`: copies of results in MLflow
- `sweeps`: runs over many settings, and their comparison
- `results`: cache keys, and the folders that hold the stages' results
"""
