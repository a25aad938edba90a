"""What an export folder holds."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ptqflow.utils.options import Count

Layout = Literal["optimum", "genai", "transformers.js"]
Kind = Literal["encoder", "encoder-decoder", "decoder"]


@dataclass(frozen=True)
class DecodingOptions:
    # Whisper's language code, such as "en". None follows the folder's config, or detects it.
    language: str | None = None
    # The most tokens to generate for one request. None allows 128, or 224 for Whisper.
    max_new_tokens: Count | None = None


@dataclass(frozen=True)
class ModelFolder:
    root: Path
    layout: Layout
    kind: Kind
    # The model files that the loader opens, in running order. A single graph is named "model".
    # Several are "encoder", "decoder" and, if the decoders are not merged, "decoder_with_past".
    graphs: dict[str, Path]
    decoding: DecodingOptions = DecodingOptions()
    # The tokenizer, configs and other files that are copied to the result.
    companions: tuple[Path, ...] = ()

    @property
    def entry(self) -> Path:
        """The graph that the user's data goes into."""
        return next(iter(self.graphs.values()))
