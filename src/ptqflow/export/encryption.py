"""An encrypted model and its key file.

Model: MODEL_MAGIC, version, nonce, then the model under AES-256-GCM with a random key.
Key: KEY_MAGIC, version, salt, nonce, then that key under one that scrypt derives from the password.
Each header is authenticated with what follows it.
"""

import os
from pathlib import Path

import onnx
import onnx_ir as ir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from ptqflow.base.errors import InputError
from ptqflow.base.files import PathLike, scratch_beside
from ptqflow.graph.files import ENCRYPTED_START, LARGEST_EMBEDDED_BYTES, to_proto, weight_bytes

MODEL_MAGIC, KEY_MAGIC = ENCRYPTED_START, b"ptqflow-key"
VERSION = 1
SALT_BYTES, NONCE_BYTES = 16, 12
# 128 MiB of memory for each guess.
SCRYPT = {"n": 2**17, "r": 8, "p": 1}


def key_path(model: Path) -> Path:
    return model.with_name(f"{model.name}.key")


def save_encrypted(model: ir.Model, path: Path, password: str) -> None:
    """The plain model never touches the disk."""
    _check_password(password)
    if weight_bytes(model) > LARGEST_EMBEDDED_BYTES:
        raise InputError(
            "A model over 1.9 GB needs external data, which cannot be loaded from memory.\n"
            "Export it unencrypted, onto an encrypted disk."
        )
    key, salt = AESGCM.generate_key(256), os.urandom(SALT_BYTES)
    contents = {
        key_path(path): _seal(_derive(password, salt), _start(KEY_MAGIC) + salt, key),
        path: _seal(key, _start(MODEL_MAGIC), to_proto(model).SerializeToString()),
    }
    with scratch_beside(path) as scratch:
        for file, content in contents.items():
            (scratch / file.name).write_bytes(content)
        for file in contents:
            (scratch / file.name).replace(file)


def load_encrypted(path: PathLike, password: str, key: PathLike | None = None) -> onnx.ModelProto:
    """Decrypt a model in memory. Its `key` file is PATH.key, unless it is given."""
    file = Path(path).expanduser()
    sealed = _read(file, MODEL_MAGIC, "encrypted model")
    secret = unwrap_key(key_path(file) if key is None else Path(key).expanduser(), password)
    if (plain := _open(secret, sealed, len(_start(MODEL_MAGIC)))) is None:
        raise InputError(
            f"{file} was changed, or the key file is another export's.\n"
            "Copy the model and its key file again."
        )
    return onnx.load_model_from_string(plain)


def unwrap_key(path: Path, password: str) -> bytes:
    _check_password(password)
    sealed, start = _read(path, KEY_MAGIC, "key file"), len(_start(KEY_MAGIC))
    key = _open(_derive(password, sealed[start : start + SALT_BYTES]), sealed, start + SALT_BYTES)
    if key is None:
        raise InputError(
            f"The password is wrong, or {path} was changed.\nCheck the password and the key file."
        )
    return key


def _check_password(password: object) -> None:
    if not isinstance(password, str) or not password:
        raise InputError("The password is empty, or is no text.\nGive a long, secret one.")


def _start(magic: bytes) -> bytes:
    return magic + bytes([VERSION])


def _derive(password: str, salt: bytes) -> bytes:
    return Scrypt(salt, 32, **SCRYPT).derive(password.encode(errors="surrogateescape"))


def _seal(key: bytes, header: bytes, content: bytes) -> bytes:
    nonce = os.urandom(NONCE_BYTES)
    return header + nonce + AESGCM(key).encrypt(nonce, content, header)


def _open(key: bytes, sealed: bytes, header: int) -> bytes | None:
    view, body = memoryview(sealed), header + NONCE_BYTES
    try:
        return AESGCM(key).decrypt(view[header:body], view[body:], view[:header])
    except (InvalidTag, ValueError):
        return None


def _read(path: Path, magic: bytes, what: str) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"The {what} {path} cannot be read: {error.strerror}.\nCheck the path."
        ) from error
    if not content.startswith(magic) or len(content) == len(magic):
        raise InputError(f"{path} is no ptqflow {what}, or is damaged.\nCopy it again.")
    if (version := content[len(magic)]) > VERSION:
        raise InputError(
            f"{path} is in {what} format {version}, and this release reads up to {VERSION}.\n"
            "Upgrade ptqflow."
        )
    return content
