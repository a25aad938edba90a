"""Edit the user's YAML files and keep their comments, which DVC's own writer would reformat."""

import io
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.representer import RoundTripRepresenter


class _NullRepresenter(RoundTripRepresenter):
    """Writes None as `null`. It is a subclass so that other users of ruamel.yaml are unaffected."""


_NullRepresenter.add_representer(
    type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
)


def load_editable(text: bytes) -> Any:
    yaml = YAML()
    yaml.preserve_quotes = True
    return yaml.load(text)


def dump_edited(content: Any, *, indent_lists: bool = False, spell_null: bool = False) -> bytes:
    """Write YAML. `indent_lists` indents list items, and `spell_null` writes None as `null`."""
    yaml = YAML()
    yaml.width = 2**16  # Wide enough that no line is ever folded.
    if indent_lists:
        yaml.indent(mapping=2, sequence=4, offset=2)
    if spell_null:
        yaml.Representer = _NullRepresenter
    yaml.dump(content, text := io.BytesIO())
    return text.getvalue()
