name: mlflow-env
channels:
- conda-forge
dependencies:
- python=3.11.7
- pip
- pip:
  - mlflow
  - onnx==1.24.0
  - onnxruntime==1.32.0
