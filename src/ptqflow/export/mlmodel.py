"""Write the files that make a folder an MLflow model.

MLflow's writer would serialize the model again and add a timestamp. The export would then neither
have the evaluated bytes nor be reproducible.
"""

import json
import platform
from collections.abc import Mapping
from pathlib import Path

from ptqflow.data.files.text import write_yaml
from ptqflow.graph.files import load_model
from ptqflow.graph.signature import Port, inputs_of, outputs_of
from ptqflow.graph.zipmap import MAPS_KEY


def write_mlmodel(model: Path, versions: Mapping[str, str]) -> None:
    loaded, python = load_model(model), platform.python_version()
    inputs, outputs = inputs_of(loaded), outputs_of(loaded)
    content: dict[str, object] = {
        "flavors": {
            "onnx": {
                "data": model.name,
                "onnx_version": versions["onnx"],
                "providers": ["CPUExecutionProvider"],
            },
            "python_function": {
                "data": model.name,
                "loader_module": "mlflow.onnx",
                "python_version": python,
                "env": {"conda": "conda.yaml", "virtualenv": "python_env.yaml"},
            },
        },
    }
    # Only a model whose inputs and outputs are all numeric tensors of known rank gets a signature.
    is_numeric = all(p.shape and p.dtype not in ("object", "str") for p in (*inputs, *outputs))
    if is_numeric and MAPS_KEY not in loaded.metadata_props:
        content["signature"] = {"inputs": _schema(inputs), "outputs": _schema(outputs)}
    write_yaml(model.with_name("MLmodel"), content)
    _write_environments(model.parent, python, versions)


def _write_environments(folder: Path, python: str, versions: Mapping[str, str]) -> None:
    """MLflow's container reads the conda file even where it builds a virtualenv."""
    pins = (f"{name}=={versions[name].split()[0]}" for name in ("onnx", "onnxruntime"))
    packages = ["mlflow", *pins]
    (folder / "requirements.txt").write_text("\n".join([*packages, ""]), newline="\n")
    virtualenv = {
        "python": python,
        "build_dependencies": ["pip"],
        "dependencies": ["-r requirements.txt"],
    }
    write_yaml(folder / "python_env.yaml", virtualenv)
    conda = {
        "name": "mlflow-env",
        "channels": ["conda-forge"],
        "dependencies": [f"python={python}", "pip", {"pip": packages}],
    }
    write_yaml(folder / "conda.yaml", conda)


def _schema(ports: list[Port]) -> str:
    def spec(port: Port) -> dict[str, object]:
        shape = [length if isinstance(length, int) else -1 for length in port.shape or ()]
        tensor = {"dtype": port.dtype, "shape": shape}
        return {"name": port.name, "type": "tensor", "tensor-spec": tensor}

    return json.dumps(list(map(spec, ports)))
