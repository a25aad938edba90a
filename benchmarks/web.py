"""Time models in Chromium's WebAssembly, on one thread.

    PYTHONPATH=tests python -m benchmarks.web FLOAT.onnx OTHER.onnx ... --sample FEED.npz
    PYTHONPATH=tests python -m benchmarks.web

The first form prints each model's speed-up. The second fits the time table of the target `web` to
the profiler's probes. Both need `tests/backends/vendors/install.sh build/runtimes web`.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx_ir as ir
from transformers_js import page_serving

from ptqflow.backends.targets import TARGETS
from ptqflow.core.time_table import RATES
from ptqflow.quantizer.profiling.measure import fit_table, variants_of

# The models take turns, and each one's shortest time counts.
TIMES = """async (feeds) => {
    const folder = "/packages/onnxruntime-web/dist/";
    const ort = await import(`${folder}ort.webgpu.min.mjs`);
    Object.assign(ort.env.wasm, { wasmPaths: folder, numThreads: 1 });
    const sessions = [], times = feeds.map(() => Infinity);
    for (const [n, feed] of feeds.entries()) {
        sessions.push(await ort.InferenceSession.create(`/models/${n}.onnx`));
        for (const [name, [type, values, shape]] of Object.entries(feed)) {
            const data = values ?? Array.from(Array(shape.reduce((a, b) => a * b)), Math.random);
            feed[name] = new ort.Tensor(type, data, shape);
        }
    }
    for (let round = 0; round < 24; round++) {
        for (const [n, session] of sessions.entries()) {
            const start = performance.now();
            await session.run(feeds[n]);
            times[n] = Math.min(times[n], 1e6 * (performance.now() - start));
        }
    }
    return times;
}"""


def shortest_times(folder: Path, feeds: list[dict]) -> np.ndarray:
    with page_serving(folder) as page:
        return np.array(page.evaluate(TIMES, feeds))


def compare(folder: Path, models: list[Path], sample: Path) -> None:
    for n, path in enumerate(models):
        shutil.copyfile(path, folder / f"{n}.onnx")
    arrays = np.load(sample).items()
    feeds = [
        {name: [a.dtype.name, a.ravel().tolist(), list(a.shape)] for name, a in arrays}
        for _ in models
    ]
    times = shortest_times(folder, feeds)
    for path, time in zip(models, times, strict=True):
        print(f"{times[0] / time:.2f}x {path}")


def fit(folder: Path, count: int) -> None:
    target = TARGETS["web"]
    variants = list(variants_of(range(count), target))
    for n, variant in enumerate(variants):
        ir.save(variant.model(), folder / f"{n}.onnx")
    feeds = [{"x": ["float32", None, list(variant.probe.input_shape)]} for variant in variants]
    work = [variant.work(target.times.channel_block) for variant in variants]
    table, error = fit_table(work, shortest_times(folder, feeds), target.times)
    print(*(f"{name}: {getattr(table, name)}" for name in RATES), sep="\n")
    print(f"These rates predict half of the models within {error:.0%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--sample", type=Path, help="the models' inputs, as an .npz file")
    parser.add_argument("--count", type=int, default=100, help="the number of probes")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.models:
            compare(Path(folder), args.models, args.sample)
        else:
            fit(Path(folder), args.count)


if __name__ == "__main__":
    main()
