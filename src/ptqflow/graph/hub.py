"""Fetch `owner/repo[@revision]/file.onnx` from the Hugging Face Hub."""

import os
from pathlib import Path, PurePosixPath

import onnx

from ptqflow.base.errors import InputError, brief


def download_model(address: str) -> Path:
    """Download a model and its external data into the user's cache, unless they are current."""
    parts = address.split("/", 2)
    if len(parts) < 3 or not all(parts) or ".." in address.split("/"):
        raise InputError(f"hf://{address} names no file.\nWrite hf://owner/repo/file.onnx.")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    owner, repository, file = parts
    name, _, revision = repository.partition("@")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    # Plain files, because the Hub's own cache links external data out of the model's folder.
    folder = cache / "ptqflow" / "hub" / owner / repository

    def fetch(member: str) -> Path:
        try:
            return Path(
                hf_hub_download(
                    f"{owner}/{name}", member, revision=revision or None, local_dir=folder
                )
            )
        except Exception as error:
            raise InputError(
                f"hf://{owner}/{repository}/{member} cannot be downloaded: {brief(error)}\n"
                "Check the address and the network, or download the file and give its path."
            ) from error

    path = fetch(file)
    for location in _data_locations(path):
        fetch(str(PurePosixPath(file).parent / location))
    return path


def _data_locations(path: Path) -> list[str]:
    try:
        graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    except Exception:
        return []  # load_model says what is wrong with the file.
    entries = (entry for tensor in graph.initializer for entry in tensor.external_data)
    locations = {entry.value for entry in entries if entry.key == "location"}
    return sorted(name for name in locations if ".." not in name and not name.startswith("/"))
