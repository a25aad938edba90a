"""An encrypted model and its key file.

Model: MODEL_MAGIC, version, nonce, then the model under AES-256-GCM with a random key.
Key: KEY_MAGIC, version, salt, nonce, then that key under one that scrypt derives from the password.
Each header is authenticated with what follows it.
While a model is being replaced, its key file holds the new key and then the former one.
"""

import os
from pathlib import Path

import onnx
import onnx_ir as ir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from ptqflow.graph.files import ENCRYPTED_START, MAX_EMBEDDED_BYTES, to_proto, weight_bytes
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import PathLike, write_bytes

MODEL_MAGIC, KEY_MAGIC = ENCRYPTED_START, b"ptqflow-key"
VERSION = 1
SALT_BYTES, NONCE_BYTES, KEY_BYTES, TAG_BYTES = 16, 12, 32, 16
WRAPPED_KEY_BYTES = len(KEY_MAGIC) + 1 + SALT_BYTES + NONCE_BYTES + KEY_BYTES + TAG_BYTES
# 128 MiB of memory for each guess.
SCRYPT = {"n": 2**17, "r": 8, "p": 1}


def key_path(model: Path) -> Path:
    return model.with_name(f"{model.name}.key")


def save_encrypted(model: ir.Model, path: Path, password: str) -> None:
    """The plain model never touches the disk."""
    _check_password(password)
    if weight_bytes(model) > MAX_EMBEDDED_BYTES:
        raise InputError(
            "A model over 1.9 GB needs external data, which cannot be loaded from memory.\n"
            "Export it unencrypted, onto an encrypted disk."
        )
    key, salt = AESGCM.generate_key(256), os.urandom(SALT_BYTES)
    wrapped = _seal(_derive(password, salt), _start(KEY_MAGIC) + salt, key)
    sealed = _seal(key, _start(MODEL_MAGIC), to_proto(model).SerializeToString())
    key_file = key_path(path)
    former = key_file.read_bytes() if key_file.is_file() else b""
    former = former if former.startswith(KEY_MAGIC) else b""
    # Two files cannot be renamed at once. With both keys at hand, either model opens.
    write_bytes(key_file, wrapped + former)
    write_bytes(path, sealed)
    if former:
        write_bytes(key_file, wrapped)


def load_encrypted(path: PathLike, password: str, key: PathLike | None = None) -> onnx.ModelProto:
    """Decrypt a model in memory. Its `key` file is PATH.key, unless it is given."""
    file = Path(path).expanduser()
    sealed = _read(file, MODEL_MAGIC, "encrypted model")
    for secret in unwrap_keys(key_path(file) if key is None else Path(key).expanduser(), password):
        if (plain := _open(secret, sealed, len(_start(MODEL_MAGIC)))) is not None:
            return onnx.load_model_from_string(plain)
    raise InputError(
        f"{file} was changed, or the key file is another export's.\n"
        "Copy the model and its key file again."
    )


def unwrap_keys(path: Path, password: str) -> list[bytes]:
    """Those that the password opens. There is more than one only after an export was killed."""
    _check_password(password)
    content, start, keys = _read(path, KEY_MAGIC, "key file"), len(_start(KEY_MAGIC)), []
    is_whole = len(content) % WRAPPED_KEY_BYTES == 0
    for offset in range(0, len(content) if is_whole else 0, WRAPPED_KEY_BYTES):
        sealed = content[offset : offset + WRAPPED_KEY_BYTES]
        salt = sealed[start : start + SALT_BYTES]
        if key := _open(_derive(password, salt), sealed, start + SALT_BYTES):
            keys.append(key)
    if not keys:
        raise InputError(
            f"The password is wrong, or {path} was changed.\nCheck the password and the key file."
        )
    return keys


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
    view, subgraph = memoryview(sealed), header + NONCE_BYTES
    try:
        return AESGCM(key).decrypt(view[header:subgraph], view[subgraph:], view[:header])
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
