import errno
import os
import signal
import subprocess
import sys
import tempfile

import pytest
from nets import residual_net

import ptqflow
from ptqflow.graph.files import load_model
from ptqflow.runtime import host, session
from ptqflow.utils.errors import InputError
from ptqflow.utils.temporary import temporary_folder

HOLDER = """
import sys
from ptqflow.utils.console import console
from ptqflow.utils.temporary import temporary_folder
with console(), temporary_folder() as folder:
    (folder / "model.onnx").write_text("weights")
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def tmpdir_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return lambda: sorted(path.name for path in tmp_path.rglob("*.onnx"))


@pytest.mark.parametrize(("how", "left"), [(signal.SIGTERM, []), (signal.SIGKILL, ["model.onnx"])])
def test_a_copy_lasts_as_long_as_its_process_or_until_the_next_run(
    how, left, tmpdir_files, tmp_path
):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER], **pipes) as holder:
        holder.stdout.readline()
        with temporary_folder():
            assert tmpdir_files() == ["model.onnx"]
        holder.send_signal(how)
        holder.wait()
    assert tmpdir_files() == left
    with temporary_folder():
        pass
    assert not list(tmp_path.iterdir())


def test_a_large_models_copy_goes_once_it_is_loaded(tmpdir_files, monkeypatch):
    monkeypatch.setattr(session, "MAX_SERIALIZED_BYTES", 0)
    net, model = residual_net()
    loaded = session.Session(load_model(model))
    assert not tmpdir_files()
    assert next(iter(loaded.run(net.feeds(1)[0]).values())).shape == (1, 10)


def test_a_full_disk_is_not_taken_for_a_model_that_does_not_load(monkeypatch):
    def no_room(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def failing_to_save(model, save_optimized=None):
        if save_optimized:
            raise InputError("ONNX Runtime cannot load the model")

    net, model = residual_net()
    monkeypatch.setattr(host, "Session", failing_to_save)
    with pytest.raises(OSError, match="No space"):
        host.optimized_operators(load_model(model))
    monkeypatch.setattr(session, "MAX_SERIALIZED_BYTES", 0)
    monkeypatch.setattr(session.ir, "save", no_room)
    with pytest.raises(OSError, match="No space"):
        ptqflow.quantize(model, net.feeds())
