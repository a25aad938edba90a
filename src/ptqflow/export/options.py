"""The `export` section of params.yaml."""

import os
from dataclasses import dataclass
from typing import Annotated

from ptqflow.core.goal import FLOOR_DB
from ptqflow.evaluation.runtimes import MAX_GAP_DB
from ptqflow.utils.errors import InputError
from ptqflow.utils.options import Between, Count

PASSWORD_VARIABLE = "PTQFLOW_PASSWORD"

# One shape for each of the model's inputs.
Shapes = tuple[tuple[Count, ...], ...]


@dataclass(frozen=True)
class ExportOptions:
    max_drop: float | None = 2.0
    min_sqnr_db: float | None = FLOOR_DB
    fold_preprocessing: bool = False
    encrypt: bool = False
    tensorrt_tables: bool = False
    # The version for the calibration cache's header. 100001 means TensorRT 10.0.1.
    tensorrt_version: Count = 100001
    horizon: bool = False
    horizon_march: str = "bayes"
    register: str | None = None
    max_runtime_gap_db: Annotated[float, Between(0)] | None = MAX_GAP_DB
    input_shapes: Shapes = ()
    context_binary: bool = False
    # A speed-up differs by several percent from one process to the next, as memory is laid out
    # differently, and no single timing's interval shows that.
    max_slowdown: Annotated[float, Between(0)] | None = 0.1
    integer_io: bool = False

    def __post_init__(self) -> None:
        for key in ("tensorrt_tables", "horizon", "register", "context_binary"):
            if self.encrypt and getattr(self, key):
                raise InputError(f"export.{key} needs a plain model.\nUnset it or export.encrypt.")
        if self.integer_io and self.fold_preprocessing:
            raise InputError("fold_preprocessing and integer_io both set the input.\nUnset one.")

    @property
    def alters_model(self) -> bool:
        """Whether the export takes other inputs than the evaluated model does."""
        return bool(self.fold_preprocessing or self.input_shapes or self.integer_io)

    @property
    def limits(self) -> dict[str, float | None]:
        """The settings that the gate goes by."""
        return {key: value for key, value in vars(self).items() if key.startswith(("max_", "min_"))}

    def password(self) -> str | None:
        """Read the password from the environment. A setting would end up in dvc.lock and MLflow."""
        if self.encrypt and not os.environ.get(PASSWORD_VARIABLE):
            raise InputError(f"export.encrypt needs a password.\nSet ${PASSWORD_VARIABLE}.")
        return os.environ[PASSWORD_VARIABLE] if self.encrypt else None
