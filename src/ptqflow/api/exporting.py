"""The members of `ONNXModule` that write its model: as an ONNX file, a folder or a package."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

import onnx_ir as ir

from ptqflow.api.options import check_floor
from ptqflow.api.view import ModelView
from ptqflow.backends.settings import check_folded_preprocessing
from ptqflow.backends.targets import TARGETS
from ptqflow.export import package
from ptqflow.export.encryption import key_path, save_encrypted
from ptqflow.export.inputs import with_fixed_shapes, with_preprocessing
from ptqflow.export.integer_io import with_integer_io
from ptqflow.export.options import ExportOptions
from ptqflow.export.output import save_folder
from ptqflow.folders.folder import ModelFolder
from ptqflow.graph import files
from ptqflow.graph.fingerprint import UUID_KEY
from ptqflow.utils.errors import InputError
from ptqflow.utils.files import PathLike
from ptqflow.utils.options import parse

log = logging.getLogger(__name__)

CHANGED_CURE = "After set_tensors, call quantize() again."


class ExportableModel(ModelView, ABC):
    # A quantized model under this SQNR is not written.
    _floor_db: float | None = None

    def export(
        self,
        f: PathLike = "./model.onnx",
        force_overwrite: bool = False,
        is_tensorrt: bool = False,
        uuid: str | None = None,
        encrypt_password: str | None = None,
        *,
        fold_preprocessing: bool = False,
        input_shapes: Sequence[Sequence[int]] | None = None,
        integer_io: bool = False,
    ) -> None:
        """Write the quantized model to a file, or the loaded model if none was quantized yet.

        Args:
            f: The path. A name with no extension gets .onnx, or .tflite for the target litert. A
                folder's result is a folder, and takes only `force_overwrite`.
            force_overwrite: Replace an existing file, unless it is the float model.
            is_tensorrt: Write the float model instead, with activation ranges in the metadata.
            uuid: An ID for the model's metadata. By default it is random.
            encrypt_password: Encrypt the model. Its key file gets the model's name plus .key.
            fold_preprocessing: Add the recipe's scaling to the graph, so that it takes raw pixels.
            input_shapes: A shape for each input, which fixes its dynamic dimensions.
            integer_io: Take and give integers, whose scales are in the model's metadata.
        """
        path = Path(f).expanduser()
        onnx_only = {"is_tensorrt": is_tensorrt, "fold_preprocessing": fold_preprocessing}
        onnx_only |= {"uuid": bool(uuid), "encrypt_password": encrypt_password is not None}
        if folder := self._model.folder:
            has_options = bool(any(onnx_only.values()) or input_shapes or integer_io)
            self._export_folder(folder, path, force_overwrite, has_options)
            return
        is_plain = is_tensorrt or not self._quantized
        suffix = ".onnx" if is_plain else TARGETS[self._result.plan.target].backend.suffix
        path = path if path.suffix or path.is_dir() else path.with_suffix(suffix)
        if package.target_named_by(path):
            self._export_package(path, force_overwrite, input_shapes or (), onnx_only)
            return
        if suffix != ".onnx":
            log.info("%s only simulates the %s file, which is the one to ship.", path, suffix)
        companions = [] if encrypt_password is None else [key_path(path)]
        files.check_destination(path, self._model.path, force_overwrite, companions)
        ExportOptions(fold_preprocessing=fold_preprocessing, integer_io=integer_io)  # Checks them.
        if is_tensorrt and fold_preprocessing:
            raise InputError("TensorRT's ranges are for a float input.\nDo not fold preprocessing.")
        if not is_tensorrt:
            self._check_floor()
        model = self._for_tensorrt() if is_tensorrt else self._current.clone()
        if fold_preprocessing:
            if self._quantized:
                check_folded_preprocessing(TARGETS[self._quantized.plan.target])
            model = with_preprocessing(model, self._samples.scaling if self._samples else None)
        if input_shapes is not None:
            shapes = parse(ExportOptions, {"input_shapes": input_shapes}).input_shapes
            model = with_fixed_shapes(model, shapes, self._samples)
        if integer_io:
            model = with_integer_io(model)
        model.metadata_props[UUID_KEY] = str(uuid or uuid4())
        if encrypt_password is None:
            files.save_model(model, path)
        else:
            save_encrypted(model, path, encrypt_password)

    def _export_folder(
        self, folder: ModelFolder, path: Path, overwrite: bool, has_options: bool
    ) -> None:
        if has_options:
            cause = "A folder is exported as its library loads it, so it takes no options."
            raise InputError(f"{cause}\nLeave them out, or open one .onnx file.")
        results = self._required_results
        self._check_floor()
        models = {name: result.model for name, result in results.items()}
        save_folder(folder, models, [result.plan for result in results.values()], path, overwrite)

    def _export_package(
        self, path: Path, overwrite: bool, shapes: Any, others: Mapping[str, object]
    ) -> None:
        target = TARGETS[self._result.plan.target]
        package.check_file(path, self._model.path, overwrite, target)
        package.refuse_options(target, others)
        self._check_floor()
        shapes = parse(ExportOptions, {"input_shapes": shapes}).input_shapes
        package.save_package(self._result.model, path, target, self._samples, shapes)
        log.info("Wrote %s. %s.md says how to use it.", path, path.name)

    def _check_floor(self) -> None:
        for result in self._results.values():
            check_floor(result.summary, self._floor_db, CHANGED_CURE)

    @abstractmethod
    def _for_tensorrt(self) -> ir.Model:
        """Return the float model with its calibrated ranges."""
