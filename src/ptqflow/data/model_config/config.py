"""Find a model's config files, beside it or at its hf:// address, and read their keys."""

import ast
import contextlib
import functools
import re
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from ptqflow.data.files.text import read_json_text
from ptqflow.data.labels.classes import Classes
from ptqflow.graph.files import HUB_PREFIX, ModelSource, load_model
from ptqflow.graph.hub import download_beside
from ptqflow.graph.signature import Port, inputs_of, outputs_of
from ptqflow.utils.errors import InputError, listing

# transformers calls unnamed classes LABEL_0, LABEL_1 and so on. Such a list counts as no names.
PLACEHOLDER = re.compile(r"LABEL_\d+")
CURE = "Give arrays that the model's own library has prepared. If the key has no effect, remove it."
NAME_A_RECIPE = "Name a recipe or write one, or give arrays or a preprocess.function."


class UnsupportedError(InputError):
    """A config file asks for something that ptqflow cannot reproduce."""


class ModelConfig:
    """A model's inputs, outputs, metadata and config files. Each is read when first asked for."""

    def __init__(self, source: ModelSource | None = None, model: ir.Model | None = None) -> None:
        self._source = None if isinstance(source, onnx.ModelProto) else source
        if model:
            self._signature = _describe(model)
        # The path of each file that was looked for, or None if it is missing.
        self._found: dict[str, Path | None] = {}

    def __str__(self) -> str:
        return "the model" if self._source is None else Path(self._source).name

    @property
    def files(self) -> dict[str, Path]:
        return {name: path for name, path in self._found.items() if path}

    def find(self, name: str, chosen: str | None = None) -> Path | None:
        """Find a file by name, or use the path that the user has `chosen` for it."""
        if chosen:
            self._found[name] = path = Path(chosen).expanduser()
            if not path.is_file():
                raise InputError(f"{path} is not a file.\nGive the path of the model's {name}.")
        elif name not in self._found:
            self._found[name] = self._search(name)
        return self._found[name]

    def read(self, name: str) -> dict[str, Any]:
        """Read a JSON object. A missing file gives an empty one."""
        content = read_json_text(path) if (path := self.find(name)) else {}
        if not isinstance(content, dict):
            raise InputError(f"{path} holds no JSON object.\nCopy it from the model's repository.")
        return content

    @property
    def inputs(self) -> list[Port]:
        return self._signature[0]

    @property
    def outputs(self) -> list[Port]:
        return self._signature[1]

    @property
    def image_input(self) -> Port | None:
        """The input named `pixel_values`, or else the first. None if its rank is not 3 or 4."""
        ports = sorted(self.inputs, key=lambda port: port.name != "pixel_values")[:1]
        return next((p for p in ports if p.shape is None or len(p.shape) in (3, 4)), None)

    @property
    def fixed_channels(self) -> int | None:
        """The image input's number of channels, if it is fixed at 1 or 3 in either layout."""
        shape = (self.image_input.shape or ()) if self.image_input else ()
        return next((int(size) for size in shape[-3::2] if size in (1, 3)), None)

    @property
    def fixed_size(self) -> list[int] | None:
        """The image input's height and width, if the model fixes both."""
        if not (self.image_input and (shape := self.image_input.shape)):
            return None
        is_last = shape[-1] in (1, 3) and shape[-3] not in (1, 3)
        fixed = [n for n in (shape[-3:-1] if is_last else shape[-2:]) if isinstance(n, int)]
        return fixed if len(fixed) == 2 else None

    @property
    def metadata_keys(self) -> list[str]:
        return list(self._signature[2])

    def metadata(self, key: str) -> Any:
        """Read an ONNX metadata value, which Ultralytics writes as a Python literal."""
        text = self._signature[2].get(key)
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return text and ast.literal_eval(text)
        return text

    @functools.cached_property
    def json(self) -> dict[str, Any]:
        return self.read("config.json")

    @property
    def metadata_classes(self) -> Classes | None:
        return _classes(self.metadata("names"), f"the metadata of {self}")

    @property
    def classes(self) -> Classes | None:
        listed = self.json.get("id2label") or self.json.get("label_names")
        return self.metadata_classes or _classes(listed, f"the config.json of {self}")

    @functools.cached_property
    def _signature(self) -> tuple[list[Port], list[Port], dict[str, str]]:
        return ([], [], {}) if self._source is None else _describe(load_model(self._source))

    def _search(self, name: str) -> Path | None:
        """Look beside the model, and in the parent of an `onnx` folder, as Optimum lays it out."""
        if self._source is None:
            return None
        if isinstance(self._source, str) and self._source.startswith(HUB_PREFIX):
            return download_beside(self._source.removeprefix(HUB_PREFIX), name)
        folder = Path(self._source).expanduser().absolute().parent
        places = [folder, folder.parent] if folder.name == "onnx" else [folder]
        return next((place / name for place in places if (place / name).is_file()), None)


def unsupported(file: str, key: str, value: Any, cure: str = CURE, when: str = "") -> InputError:
    cause = f"The model's {file} sets {key} to {value!r:.80}, which ptqflow cannot follow {when}"
    return UnsupportedError(f"{cause.strip()}.\n{cure}")


def refuse_unknown(file: str, settings: Mapping[str, Any], known: Container[str]) -> None:
    """Refuse keys outside `known`, unless their value is null or empty."""
    is_set = (key for key, value in settings.items() if value not in (None, {}, []))
    if unknown := [key for key in is_set if key not in known]:
        cause = f"The model's {file} sets {listing(unknown, 8)}, which ptqflow cannot follow"
        raise InputError(f"{cause}.\n{CURE}")


def typed(file: str, settings: Mapping[str, Any], key: str, kind: Any, default: Any = None) -> Any:
    """Return a key's value, or `default` if it is null or missing. Raise if its type is wrong."""
    if (value := settings.get(key)) is None:
        return default
    if not isinstance(value, kind):
        raise unsupported(file, key, value, "Copy the file from the model's repository.")
    return value


def _describe(model: ir.Model) -> tuple[list[Port], list[Port], dict[str, str]]:
    return inputs_of(model), outputs_of(model), dict(model.metadata_props)


def _classes(listed: Any, source: str) -> Classes | None:
    if isinstance(listed, dict):
        by_index = {str(index): name for index, name in listed.items()}
        listed = [by_index.get(str(index)) for index in range(len(by_index))]
    if not isinstance(listed, list) or not listed or None in listed:
        return None
    names = list(map(str, listed))
    return None if all(map(PLACEHOLDER.fullmatch, names)) else Classes(names, source)
