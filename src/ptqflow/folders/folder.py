"""What an export folder holds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Layout = Literal["optimum", "genai", "transformers.js"]
Kind = Literal["encoder", "encoder-decoder", "decoder"]


@dataclass(frozen=True)
class ModelFolder:
    root: Path
    layout: Layout
    kind: Kind
    # The model files that the loader opens, in running order. A single graph is named "model".
    # Several are "encoder", "decoder" and, if the decoders are not merged, "decoder_with_past".
    graphs: dict[str, Path]

    @property
    def entry(self) -> Path:
        """The graph that the user's data goes into."""
        return next(iter(self.graphs.values()))
