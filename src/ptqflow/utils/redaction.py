"""Keep the passwords and tokens of MLflow and Hugging Face out of messages and logs."""

import contextlib
import logging
import os
import re
import traceback
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from ptqflow.utils.errors import brief

MASK = "***"
SECRET_VARIABLES = """MLFLOW_TRACKING_PASSWORD MLFLOW_TRACKING_TOKEN DATABRICKS_PASSWORD
DATABRICKS_TOKEN DATABRICKS_CLIENT_SECRET HF_TOKEN HUGGING_FACE_HUB_TOKEN""".split()
ADDRESS_VARIABLES = "MLFLOW_TRACKING_URI MLFLOW_REGISTRY_URI DATABRICKS_HOST HF_ENDPOINT".split()
SECRET_KEY = re.compile("pass|pwd|token|secret|key|sig|auth|cred", re.IGNORECASE)
# A secret with fewer characters could match by chance, so it is masked only as a whole word.
DISTINCT_LENGTH = 8
# Patterns for secrets after a telltale prefix: ://user:password@, Bearer TOKEN, or token=VALUE.
BY_CONTEXT = (
    r"(?<=://)[^\s/:]*:[^\s/]*(?=@)",
    r"(?:(?<=Basic )|(?<=Bearer ))(?![a-z]+\b(?![-+/=]))[\w+/=.~-]+",
    r"(?i:(?<=token=)|(?<=signature=)|(?<=sig=)|(?<=password=))[^\s&'\"]+",
)


def redact(text: str) -> str:
    patterns = [*map(_secret_pattern, _secrets()), *BY_CONTEXT]
    # Find all matches first. Masking one secret could stop an overlapping secret from matching.
    spans = sorted(match.span() for pattern in patterns for match in re.finditer(pattern, text))
    shown, position = list[str](), 0
    for start, end in spans:
        if start > position or not shown:
            shown.append(text[position:start])
        position = max(position, end)
    return MASK.join([*shown, text[position:]])


def redacted_brief(error: BaseException) -> str:
    """An error on one line. Redacting comes first, since shortening could cut a secret in two."""
    return brief(redact(str(error)).strip() or type(error).__name__)


@contextlib.contextmanager
def redacted_logs() -> Iterator[None]:
    """Redact the records of every logger. urllib3, for example, logs the URL that it retries."""
    make_record = logging.getLogRecordFactory()

    def make_redacted(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        with contextlib.suppress(TypeError, ValueError):  # `logging` reports bad arguments later.
            if (message := redact(record.getMessage())) != record.getMessage():
                record.msg, record.args = message, ()
        if record.exc_info and record.exc_info[1]:
            trace = "".join(traceback.format_exception(record.exc_info[1]))
            record.exc_info, record.exc_text = None, redact(trace)
        return record

    logging.setLogRecordFactory(make_redacted)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)


def _secrets() -> set[str]:
    # A pasted token may hold a line break. Messages show that as \n, so match each line separately.
    secrets = {os.environ.get(name, "").strip() for name in SECRET_VARIABLES}
    secrets |= {line.strip() for secret in secrets for line in secret.splitlines()}
    for name in ADDRESS_VARIABLES:
        for secret in _secrets_in(os.environ.get(name, "").strip()):
            # URL parsers split a password at these characters, and errors may quote a piece.
            secrets |= {secret, unquote(secret), *re.split("[/?#@:]", secret)}
    return secrets - {""}


def _secrets_in(address: str) -> Iterator[str]:
    """The secrets in a URL. It is parsed by hand, since urlsplit misreads malformed URLs."""
    rest = address.split("://", 1)[-1]
    user, _, password = rest.rpartition("@")[0].partition(":")
    # A user name without a password is a token, unless the @ belongs to the URL's path.
    yield password or ("" if "/" in user else user)
    # In a mistyped URL such as user:password%40host, the password looks like a non-numeric port.
    if (port := re.match(r"[^/:@\[]+:([^/@]+)(/|$)", rest)) and not port[1].isdigit():
        yield from (port[1], port[1].partition("%40")[0])
    for text in (address, unquote(address)):
        # The decoded address reveals PWD=... inside an ODBC connection string.
        for key, value in re.findall(r"[?&;]([^?&;=]+)=([^&;]*)", text):
            if SECRET_KEY.search(key) or len(value) >= DISTINCT_LENGTH:
                yield value


def _secret_pattern(secret: str) -> str:
    """A regex for `secret` in any letter case, and with any character encoded or escaped."""

    def character(plain: str) -> str:
        encoded = "".join(f"%(?:25)?{byte:02x}" for byte in plain.encode(errors="surrogateescape"))
        escaped = rf"\\u{ord(plain):04x}|\\x{ord(plain):02x}"
        return rf"(?:\\{{0,3}}{re.escape(plain)}|{encoded}|{escaped})"

    pattern = "".join(map(character, secret))
    if len(secret) >= DISTINCT_LENGTH:
        return f"(?i){pattern}"
    return rf"(?i)(?:(?<![a-z0-9])|(?<=%[0-9a-f]{{2}})){pattern}(?![a-z0-9])"
