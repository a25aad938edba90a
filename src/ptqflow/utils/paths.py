"""Remove folder names from exports and MLflow runs, since they can name people and customers."""

import re
from pathlib import PureWindowsPath

_HOME = re.compile(r"(?:[A-Za-z]:)?[\\/]+(?:home|Users)[\\/]+[^\\/]+[\\/]*")
# Tensor names such as /stem/Conv look like paths. So a match is a path only if it starts with
# a drive or a well-known folder, or ends with a file extension.
_PATH_START = re.compile(
    r"[A-Z]:(?!\\+n)"  # A drive, but not "A:" before an escaped line break, as in chat templates.
    r"|(?:[A-Za-z]:)?[\\/]+(?:home\d*|Users|root|mnt|media|srv|tmp|var|opt|usr|Volumes|workspace"
    r"|content|data\d*|datasets?|scratch|projects?|work|kaggle|nfs|gpfs|lustre|dbfs)[\\/]"
)
_FILE_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,10}\b[^\\/]*$")
_CANDIDATE = re.compile(
    r"""(?:(?<![\w./\\:~>-])|(?<=file://))
    (?:[A-Za-z]:[\\/]+|\\\\+|/)
    (?:[\w.][^\\/\n'"<>|,;:{}]*(?<!\s)[\\/]+)+  # Folders, whose names may hold spaces.
    [^\\/\s'"<>|,;(){}]*""",
    re.VERBOSE,
)


def short_path(path: str) -> str:
    """Cut a POSIX or Windows path to its base name. A relative path such as data/a is kept."""
    parsed = PureWindowsPath(path)
    if not (parsed.root or path.startswith("~") or parsed.parts[:1] == ("..",)):
        return path
    return "~" if _HOME.fullmatch(path) else parsed.name or "..."


def without_paths(text: str) -> str:
    """Cut each absolute path in free text down to its base name."""

    def shorten(match: re.Match[str]) -> str:
        is_path = _PATH_START.match(match[0]) or _FILE_EXTENSION.search(match[0])
        return short_path(match[0]) if is_path else match[0]

    return _CANDIDATE.sub(shorten, text)
