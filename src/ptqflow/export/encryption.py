"""Write and read an encrypted model and its key file.

The model file: MODEL_MAGIC, version, nonce, then the model under AES-256-GCM with a random key.
The key file: KEY_MAGIC, version, salt, nonce, then the random key, encrypted with a key that
scrypt derives from the password. In both files the header is authenticated too.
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
MODEL_HEADER, KEY_HEADER = MODEL_MAGIC + bytes([VERSION]), KEY_MAGIC + bytes([VERSION])
SALT_BYTES, NONCE_BYTES, KEY_BYTES, TAG_BYTES = 16, 12, 32, 16
WRAPPED_KEY_BYTES = len(KEY_HEADER) + SALT_BYTES + NONCE_BYTES + KEY_BYTES + TAG_BYTES
# With these parameters each password guess needs 128 MiB of memory, which slows brute force.
SCRYPT = {"n": 2**17, "r": 8, "p": 1}


def key_path(model: Path) -> Path:
    return model.with_name(f"{model.name}.key")


def save_encrypted(model: ir.Model, path: Path, password: str) -> None:
    """Write the model and its key file. The unencrypted model never touches the disk."""
    if weight_bytes(model) > MAX_EMBEDDED_BYTES:
        raise InputError(
            "A model over 1.9 GB needs external data, which cannot be loaded from memory.\n"
            "Export it unencrypted, onto an encrypted disk."
        )
    key, salt = AESGCM.generate_key(256), os.urandom(SALT_BYTES)
    wrapped = _encrypt(_derive(password, salt), KEY_HEADER + salt, key)
    encrypted = _encrypt(key, MODEL_HEADER, to_proto(model).SerializeToString())
    key_file = key_path(path)
    old_keys = key_file.read_bytes() if key_file.is_file() else b""
    old_keys = old_keys if old_keys.startswith(KEY_MAGIC) else b""
    # Two files cannot be replaced atomically. Keep the old key until the new model is in place, so
    # that an interrupted export leaves a model that opens.
    write_bytes(key_file, wrapped + old_keys)
    write_bytes(path, encrypted)
    if old_keys:
        write_bytes(key_file, wrapped)


def load_encrypted(path: PathLike, password: str, key: PathLike | None = None) -> onnx.ModelProto:
    """Decrypt an exported model in memory, and return it as a ModelProto.

    `key` is the key file, by default `path` plus ".key". Raises InputError if the password is wrong
    or if either file was changed.
    """
    file = Path(path).expanduser()
    encrypted = _read(file, MODEL_MAGIC, "encrypted model")
    for secret in unwrap_keys(key_path(file) if key is None else Path(key).expanduser(), password):
        if (plain := _decrypt(secret, encrypted, len(MODEL_HEADER))) is not None:
            return onnx.load_model_from_string(plain)
    raise InputError(f"{file} was changed, or the key file is another export's.\nCopy both again.")


def unwrap_keys(path: Path, password: str) -> list[bytes]:
    """Decrypt the keys in a key file. It has several only after an interrupted export."""
    content = _read(path, KEY_MAGIC, "key file")
    salt_start, keys = len(KEY_HEADER), []
    is_whole = len(content) % WRAPPED_KEY_BYTES == 0
    for offset in range(0, len(content) if is_whole else 0, WRAPPED_KEY_BYTES):
        encrypted = content[offset : offset + WRAPPED_KEY_BYTES]
        salt = encrypted[salt_start : salt_start + SALT_BYTES]
        if key := _decrypt(_derive(password, salt), encrypted, salt_start + SALT_BYTES):
            keys.append(key)
    if not keys:
        raise InputError(f"The password is wrong, or {path} was changed.\nCheck both.")
    return keys


def _derive(password: str, salt: bytes) -> bytes:
    if not isinstance(password, str) or not password:
        raise InputError("The password is empty, or is not a string.\nGive a long, secret one.")
    return Scrypt(salt, KEY_BYTES, **SCRYPT).derive(password.encode(errors="surrogateescape"))


def _encrypt(key: bytes, header: bytes, content: bytes) -> bytes:
    nonce = os.urandom(NONCE_BYTES)
    return header + nonce + AESGCM(key).encrypt(nonce, content, header)


def _decrypt(key: bytes, encrypted: bytes, header_size: int) -> bytes | None:
    """Returns None if the key is wrong or the bytes were changed."""
    view, nonce_end = memoryview(encrypted), header_size + NONCE_BYTES
    header, nonce, ciphertext = view[:header_size], view[header_size:nonce_end], view[nonce_end:]
    try:
        return AESGCM(key).decrypt(nonce, ciphertext, header)
    except (InvalidTag, ValueError):
        return None


def _read(path: Path, magic: bytes, what: str) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.\nCheck the path.") from error
    if not content.startswith(magic) or len(content) == len(magic):
        raise InputError(f"{path} is not a ptqflow {what}, or is damaged.\nCopy it again.")
    if (version := content[len(magic)]) > VERSION:
        raise InputError(f"{path} is in the newer {what} format {version}.\nUpgrade ptqflow.")
    return content
