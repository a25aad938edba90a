import numpy as np
import onnx
import pytest
from nets import Net, sqnr
from onnxruntime import quantization
from PIL import Image

from ptqflow import CalibrationReader, InputError

DATA = np.float32(np.random.default_rng(0).uniform(-1, 1, (6, 3, 12, 12)))
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 12, 12, 3), np.uint8)
HALF = {"mean": 0.5, "std": 0.5}


def model(**options):
    net = Net(**options)
    return net.model(net.stem())


def text_model():
    net = Net(("T",), dtype=np.int64)
    return net.model(net.op("Add", net.x, net.input("mask", ("N", "T"), np.int64)))


def read(source, network=None, **options):
    return np.concatenate(
        [feed["x"] for feed in CalibrationReader(network or model(), source, **options)]
    )


class Tensor:
    """Behaves as a PyTorch tensor that needs detaching."""

    def __init__(self, array):
        self.shape, self.cpu = array.shape, lambda: array

    def detach(self):
        return self


def reused_buffer():
    buffer = np.empty_like(DATA[0])
    for sample in DATA:
        buffer[:] = sample
        yield buffer


SOURCES = {
    "array": lambda: DATA,
    "array of batches": lambda: DATA[:, None],
    "dict of arrays": lambda: {"x": DATA},
    "unbatched": lambda: list(DATA),
    "float64": lambda: list(DATA.astype(float)),
    "tuples": lambda: [(sample[None],) for sample in DATA],
    "dicts": lambda: ({"x": sample[None], "label": 1} for sample in DATA),
    "loader": lambda: [
        [Tensor(DATA[:4]), Tensor(np.arange(4))],
        [Tensor(DATA[4:]), Tensor(np.arange(2))],
    ],
    "reused buffer": reused_buffer,
    "reader": lambda: CalibrationReader(model(), DATA),
}


@pytest.mark.parametrize("batch", ["N", 1, 4])
@pytest.mark.parametrize("source", SOURCES)
def test_python_sources(source, batch):
    got = read(SOURCES[source](), model(batch=batch))
    np.testing.assert_array_equal(got, DATA[[0, 1, 2, 3, 4, 5, 4, 5]] if batch == 4 else DATA)


@pytest.mark.parametrize(
    "source", ["all.npy", "all.npz", "npy", "npz", "bin", "npy/*.npy", "list.txt"]
)
def test_array_files(tmp_path, source):
    np.save(tmp_path / "all.npy", DATA)
    np.savez_compressed(tmp_path / "all.npz", x=DATA)
    for folder in ("npy", "npz", "bin"):
        (tmp_path / folder).mkdir()
    for index, sample in enumerate(DATA):
        np.save(tmp_path / f"npy/{index}.npy", sample)
        np.savez(tmp_path / f"npz/{index}.npz", sample[None])
        sample.tofile(tmp_path / f"bin/{index}.bin")
    (tmp_path / "list.txt").write_text("".join(f"bin\\{index}.bin\r\n" for index in range(6)))
    np.testing.assert_array_equal(read(tmp_path / source), DATA)


@pytest.mark.parametrize("source", ["png", "paths", "channels last", "channels first", "rgb"])
def test_pixels_go_through_the_recipe(tmp_path, source):
    for index, picture in enumerate(PIXELS):
        Image.fromarray(picture).save(tmp_path / f"{index}.png")
        picture.transpose(2, 0, 1).tofile(tmp_path / f"{index}.rgb")
    given = {
        "paths": sorted(tmp_path.glob("*.png")),
        "channels last": PIXELS,
        "channels first": list(np.float32(PIXELS.transpose(0, 3, 1, 2))),
    }.get(source, tmp_path / f"*.{source}")
    got = read(given, recipe=HALF | {"dump_layout": "nchw"}, normalized=False)
    np.testing.assert_allclose(got, PIXELS.transpose(0, 3, 1, 2) / 127.5 - 1, atol=1e-6)


def test_several_integer_inputs_of_changing_length():
    samples = [(np.arange(n, dtype=np.int32), [1] * n) for n in (3, 9)]
    feeds = list(CalibrationReader(text_model(), samples))
    assert [(f["x"].shape, f["mask"].dtype) for f in feeds] == [
        ((1, 3), np.int64),
        ((1, 9), np.int64),
    ]


def test_onnx_runtimes_quantizer_takes_the_reader(tmp_path):
    onnx.save(model(), tmp_path / "float.onnx")
    reader = CalibrationReader(tmp_path / "float.onnx", DATA)
    quantization.quantize_static(
        tmp_path / "float.onnx", tmp_path / "int8.onnx", reader, reduce_range=True
    )
    assert reader.get_next() is None and len(reader) == 6
    reader.rewind()
    assert sqnr(model(), tmp_path / "int8.onnx", [reader.get_next()]) > 25
    calibrator = quantization.create_calibrator(
        tmp_path / "float.onnx", augmented_model_path=tmp_path / "a.onnx"
    )
    with pytest.raises(InputError, match=r"(?s)is a calibrator.*gives example inputs"):
        read(calibrator)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            [DATA[0], DATA[0, :, :9]],
            r'Sample 1 is 3x9x12 float32, but input "x" \(Nx3x12x12 float32\)',
        ),
        ([np.float32(PIXELS[:1])], "channels last"),
        ([PIXELS[0].transpose(2, 0, 1)], "set normalized to false"),
        ([{"image": DATA[:1]}], 'keys image, but the model takes "x"'),
        ([(DATA[:1], DATA[:1])], "has 2 arrays, but the model takes 1"),
        ([object()], "no array of numbers"),
        (iter([]), "gave no samples"),
        (reused_buffer, "uncalled"),
        ([DATA[0] * np.nan], "All calibration samples hold NaN"),
    ],
)
def test_wrong_samples_name_the_cause(source, message):
    with pytest.raises(InputError, match=message):
        read(source)


def test_samples_with_nan_are_left_out_with_a_warning(warnings_of):
    np.testing.assert_array_equal(read([DATA[0], DATA[1] * np.nan]), DATA[:1])
    assert "hold NaN: Sample 1" in warnings_of()


def test_a_jpeg_in_place_of_a_dump_is_recognized(tmp_path):
    Image.fromarray(PIXELS[0]).save(tmp_path / "0.rgb", "JPEG")
    with pytest.raises(InputError, match=r"(?s)0\.rgb holds .* needs 1,728.*like a JPEG"):
        read(tmp_path)


def test_pickles_and_oversized_arrays_are_refused(tmp_path, monkeypatch):
    np.save(tmp_path / "objects.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(InputError, match="pickles are never loaded"):
        read(tmp_path / "objects.npy")
    np.savez_compressed(tmp_path / "large.npz", x=DATA)
    monkeypatch.setattr("ptqflow.data.arrays.files.MAX_ARRAY_BYTES", 1000)
    with pytest.raises(InputError, match="10,368 bytes, over the limit"):
        read(tmp_path / "large.npz")


def test_all_broken_files_are_listed_and_can_be_skipped(tmp_path, warnings_of):
    Image.fromarray(PIXELS[0]).save(tmp_path / "good.png")
    for name in ("bad1.jpg", "bad2.png"):
        (tmp_path / name).write_text("404")
    with pytest.raises(InputError, match=r"(?s)2 of 3 .*bad1\.jpg.*bad2\.png.*skip_broken"):
        read(tmp_path, recipe=HALF)
    assert len(read(tmp_path, recipe=HALF, skip_broken=True)) == 1
    assert "bad2.png" in warnings_of()


@pytest.mark.parametrize("first", ["time", 6])
def test_files_of_one_sample_each_are_not_cut_along_time(tmp_path, first):
    net = Net((1, 4), batch=first)
    for index in range(2):
        np.save(tmp_path / f"{index}.npy", np.full((6, 1, 4), index, np.float32))
    feeds = CalibrationReader(net.model(net.linear(net.x, 4, 4)), tmp_path)
    assert [(feed["x"].shape, feed["x"].mean()) for feed in feeds] == [
        ((6, 1, 4), 0),
        ((6, 1, 4), 1),
    ]


def test_interleaved_dumps_need_their_layout_named(tmp_path, warnings_of):
    PIXELS[0].tofile(tmp_path / "0.rgb")
    got = read(tmp_path, recipe={"divisor": 1, "dump_layout": "nhwc"}, normalized=False)
    assert (got[0] == PIXELS[0].transpose(2, 0, 1)).all() and not warnings_of()
    with pytest.raises(InputError, match=r"^Nothing in a dump.*\nSet the recipe's dump_layout"):
        read(tmp_path, recipe=HALF, normalized=False)


def test_an_empty_array_file_is_refused(tmp_path):
    np.save(tmp_path / "empty.npy", DATA[:0])
    with pytest.raises(InputError, match="holds no samples"):
        read(tmp_path / "empty.npy")
