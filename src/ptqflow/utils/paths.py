"""Take the user's folders out of what leaves the machine. They name people and customers."""

import re
from pathlib import PureWindowsPath

_HOME = re.compile(r"(?:[A-Za-z]:)?[\\/]+(?:home|Users)[\\/]+[^\\/]+[\\/]*")
# Tensor names and escaped text look much like paths, so one must start or end as only paths do.
_PATH_START = re.compile(
    r"[A-Z]:(?!\\+n)"  # A drive, but not "A:" before an escaped line break, as in chat templates.
    r"|(?:[A-Za-z]:)?[\\/]+(?:home\d*|Users|root|mnt|media|srv|tmp|var|opt|usr|Volumes|workspace"
    r"|content|data\d*|datasets?|scratch|projects?|work|kaggle|nfs|gpfs|lustre|dbfs)[\\/]"
)
_FILE_ENDING = re.compile(r"\.[A-Za-z][A-Za-z0-9]{0,10}\b[^\\/]*$")
_CANDIDATE = re.compile(
    r"""(?:(?<![\w./\\:~>-])|(?<=file://))
    (?:[A-Za-z]:[\\/]+|\\\\+|/)
    (?:[\w.][^\\/\n'"<>|,;:{}]*(?<!\s)[\\/]+)+  # Folders, whose names may hold spaces.
    [^\\/\s'"<>|,;(){}]*""",
    re.VERBOSE,
)


def short_path(path: str) -> str:
    """Only the last name of a path that leads outside the working folder, on any system."""
    parsed = PureWindowsPath(path)
    if not (parsed.root or path.startswith("~") or parsed.parts[:1] == ("..",)):
        return path
    return "~" if _HOME.fullmatch(path) else parsed.name or "..."


def without_paths(text: str) -> str:
    """Free text, with each absolute path cut down to its last name."""

    def shorten(found: re.Match[str]) -> str:
        is_path = _PATH_START.match(found[0]) or _FILE_ENDING.search(found[0])
        return short_path(found[0]) if is_path else found[0]

    return _CANDIDATE.sub(shorten, text)
