"""Fetch the files at `[type/]owner/repo[@revision][/path]` from the Hugging Face Hub."""

import contextlib
import os
import re
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from ptqflow.graph.storage import external_files
from ptqflow.utils.errors import InputError
from ptqflow.utils.redaction import redact, redacted_brief, redacted_logs

if TYPE_CHECKING:
    from huggingface_hub import HfUri

ADDRESS_HELP = (
    "Write hf://owner/repo/file.onnx, or hf://[datasets/|spaces/]owner/repo[@revision]/file.onnx."
)


def download_model(address: str) -> Path:
    """Download a model and its external data into the user's cache. Skip up-to-date files."""
    member = PurePosixPath(_parse(address)[0].path_in_repo)
    path = _fetch(address, member)
    assert path is not None
    try:
        files = external_files(ir.from_proto(onnx.load(path, "protobuf", load_external_data=False)))
    except Exception:
        return path  # load_model will report what is wrong with the file.
    for file in files:
        if not file.anchor and ".." not in file.parts:
            _fetch(address, member.parent / file.as_posix())
    return path


def download(address: str) -> Path | None:
    """Download one file. A model brings its external data."""
    member = PurePosixPath(_parse(address)[0].path_in_repo)
    return download_model(address) if member.suffix == ".onnx" else _fetch(address, member)


def list_folder(address: str) -> tuple[Path, list[str]]:
    """Return the folder's place in the user's cache, and the paths of its files from there."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import is_offline_mode, list_repo_files

    uri, objection = _parse(address, is_file=False)
    cache, inner = _cache_folder(uri), PurePosixPath(uri.path_in_repo)
    try:
        if is_offline_mode() and cache.is_dir():
            names = [p.relative_to(cache).as_posix() for p in cache.rglob("*") if p.is_file()]
        else:
            with redacted_logs():
                names = list_repo_files(uri.id, revision=uri.revision, repo_type=uri.type)
    except Exception as error:
        raise InputError(
            f"{redact(f'hf://{address}')} cannot be listed: {redacted_brief(error)}\n"
            f"{objection}Check the address and the network, or download it and give its path."
        ) from None
    paths = [path for path in map(PurePosixPath, names) if path.is_relative_to(inner)]
    return cache / inner, sorted(str(path.relative_to(inner)) for path in paths)


def download_beside(address: str, name: str) -> Path | None:
    """Download a file from the model's folder, or else from the top of its repository."""
    folder = PurePosixPath(_parse(address)[0].path_in_repo).parent
    for member in dict.fromkeys([folder / name, PurePosixPath(name)]):
        if path := _fetch(address, member, is_required=False):
            return path
    return None


def _fetch(address: str, member: PurePosixPath, is_required: bool = True) -> Path | None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    uri, objection = _parse(address)
    options: dict[str, Any] = {"revision": uri.revision, "local_dir": _cache_folder(uri)}
    if uri.type != "model":
        options["repo_type"] = uri.type
    try:
        with redacted_logs():
            return Path(hf_hub_download(uri.id, str(member), **options))
    except Exception as error:
        if isinstance(error, EntryNotFoundError) and not is_required:
            return None
        what = "" if member == PurePosixPath(uri.path_in_repo) else f"{member} of "
        # `from None` keeps the original error out of tracebacks, as it could show the user's token.
        raise InputError(
            f"{what}{redact(f'hf://{address}')} cannot be downloaded: {redacted_brief(error)}\n"
            f"{objection}Check the address and the network, or download the file and give its path."
        ) from None


def _parse(address: str, is_file: bool = True) -> tuple["HfUri", str]:
    """Parse the address, and retry leniently if that fails.

    Also return the first try's error message, or "". The message is shown if the download fails.
    """
    from huggingface_hub import parse_hf_uri
    from huggingface_hub.errors import HfUriError

    uri, objection, shown = None, "", redact(f"hf://{address}")
    try:
        uri = parse_hf_uri(f"hf://{address}")
    except HfUriError as error:
        objection = f"{redact(error.msg).strip()} "
        # Try again, to accept "owner/repo@/file" or an owner whose name is "model".
        with contextlib.suppress(HfUriError):
            uri = parse_hf_uri("hf://models/" + re.sub(r"^([^/]+/[^/]+)@/", r"\1/", address))
    if uri is None:
        raise InputError(f"{shown} is no address on the Hub: {objection.strip()}\n{ADDRESS_HELP}")
    if (is_file and not uri.path_in_repo) or ".." in uri.path_in_repo.split("/"):
        raise InputError(f"{shown} names no file.\n{objection}{ADDRESS_HELP}")
    if uri.type == "bucket":
        raise InputError(f"{shown} is a bucket, not a repository.\nFetch it with `hf buckets cp`.")
    return uri, objection


def _cache_folder(uri: "HfUri") -> Path:
    """Return a folder in ptqflow's cache, since Hugging Face's cache uses symlinks."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ptqflow" / "hub"
    revision = f"@{uri.revision.replace('/', '%2F')}" if uri.revision else ""
    return cache / ("" if uri.type == "model" else f"{uri.type}s") / f"{uri.id}{revision}"
