"""Tell from names alone which files of a folder its loader opens."""

import fnmatch
import itertools
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path, PurePosixPath

CONFIG, GENAI_CONFIG, WEB_FOLDER = "config.json", "genai_config.json", "onnx"
# The sets of graphs that the loaders open, best first. The last two are old exports of a decoder.
GRAPH_SETS = (
    {"encoder": "encoder_model", "decoder": "decoder_model_merged"},
    {
        "encoder": "encoder_model",
        "decoder": "decoder_model",
        "decoder_with_past": "decoder_with_past_model",
    },
    {"encoder": "encoder_model", "decoder": "decoder_model"},
    {"model": "model"},
    {"model": "decoder_model_merged"},
    {"model": "decoder_with_past_model"},
)
# The endings that publishers give to quantized and optimized copies of a float model.
VARIANT = re.compile(r"_(quantized|optimized|O[1-4]|fp16|bnb4|q\d(f16)?|q?u?int[48](_\w+)?)\.onnx$")
# Only files with these names go with the model, since any other could be private.
SETTINGS = """config.json generation_config.json genai_config.json preprocessor_config.json
processor_config.json tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json
normalizer.json vocab.txt vocab.json vocab-???.json target_vocab.json entity_vocab.json merges.txt
bpe.codes tekken.json *.tiktoken *.spm tokenizer.model spiece.model spm*.model sentencepiece*.model
chat_template.json chat_template.jinja modules.json config_sentence_transformers.json
sentence_*_config.json configuration_*.py modeling_*.py tokenization_*.py processing_*.py
image_processing_*.py feature_extraction_*.py""".split()
DOCUMENTS = ("README.md", "LICENSE*", "LICENCE*", "NOTICE*")
# Loaders look one folder down. Two more are listed, to say where a repository keeps its models.
MAX_DEPTH = 3


def list_files(root: Path) -> list[str]:
    """List the files that are not hidden, with their paths from `root`."""
    names: list[str] = []
    for place, folders, files in os.walk(root, followlinks=True):
        inner = Path(place).relative_to(root)
        folders[:] = [f for f in folders if not f.startswith(".") and len(inner.parts) < MAX_DEPTH]
        names += [(inner / file).as_posix() for file in files if not file.startswith(".")]
    return sorted(names)


def matching(names: Collection[str], place: str, patterns: Collection[str]) -> list[str]:
    """Return the files directly in the folder `place` whose names fit one of the patterns."""
    paths = (path for path in map(PurePosixPath, names) if path.parent == PurePosixPath(place))
    return [str(p) for p in paths if any(fnmatch.fnmatchcase(p.name, fit) for fit in patterns)]


def find_graphs(names: Collection[str]) -> dict[str, str] | None:
    """Pick the float graphs by their standard names, or else the only graph that there is."""
    # Optimum's optimizer leaves only graphs that end in _optimized, which are still float.
    forms = "{}.onnx", "onnx/{}.onnx", "{}_optimized.onnx"
    for form, stems in itertools.product(forms, GRAPH_SETS):
        graphs = {graph: form.format(stem) for graph, stem in stems.items()}
        if all(file in names for file in graphs.values()):
            return graphs
    found = [file for place in ("", WEB_FOLDER) for file in matching(names, place, ["*.onnx"])]
    floats = [file for file in found if not VARIANT.search(file)]
    # A variant with no float model beside it may be of a graph that the float one needs.
    is_alone = len({VARIANT.sub(".onnx", file) for file in found}) == 1
    return {"model": (floats or found)[0]} if is_alone and len(floats or found) == 1 else None


def suits_the_web(graphs: Mapping[str, str | Path]) -> bool:
    """Tell whether transformers.js could run these graphs. Its decoder has to be merged."""
    return len(graphs) == 1 or "merged" in Path(graphs["decoder"]).name
