"""Decode, resize and split the data, and normalize the float model's graph."""

from pathlib import Path

from ptqflow import engine
from ptqflow.data.splits import DataOptions, choose_entries, store_splits
from ptqflow.graph.files import load_model, save_model
from ptqflow.graph.signature import inputs_of
from ptqflow.workflow.config import ModelOptions, PreprocessOptions
from ptqflow.workflow.stages import stage


@stage("preprocess")
def main(model: ModelOptions, data: DataOptions, preprocess: PreprocessOptions, out: Path) -> None:
    original = load_model(model.path)
    loader = preprocess.loader(inputs_of(original), data)
    listed, facts = choose_entries(data, loader)
    samples = store_splits(listed, loader, out)
    save_model(engine.prepare(original, samples["calibration"]), out / "model.onnx")
    facts.save(out)


if __name__ == "__main__":
    main()
