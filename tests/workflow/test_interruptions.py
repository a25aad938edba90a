import signal

import pytest

from ptqflow.utils.files import clear_leftovers

resource = pytest.importorskip("resource", reason="needs POSIX signals and limits")

# The stage kills itself once its model is written, before it writes anything else.
KILLER = """
import os, signal

def then_die(function):
    def fatal(*arguments):
        function(*arguments)
        os.kill(os.getpid(), {number})
    return fatal

if os.environ.get("DIE_IN") == os.environ.get("DVC_STAGE", "by hand"):
    from ptqflow.quantizer import result
    from ptqflow.export import bundle

    result.save_model = then_die(result.save_model)
    bundle.write_model = then_die(bundle.write_model)
"""


@pytest.fixture
def mortal(project):
    project.at_startup(KILLER.format(number=int(signal.SIGKILL)))
    project.edit("params.yaml", "enabled: true", "enabled: false")
    project.edit("params.yaml", "effort: standard", "effort: fast")
    return project


def test_killed_stages_leave_nothing_that_passes_for_a_result(mortal):
    before = mortal.files("models/export")
    for stage in ("quantize", "export"):
        mortal.environment["DIE_IN"] = stage
        assert "exited with -9" in mortal.run("dvc", "repro", ok=False).replace("137", "-9")
        after = mortal.files("models/export")
        assert b"Changed since: quantize.effort" in after.pop("STALE.txt") and after == before
        assert list(mortal.root.glob("*/.*.partial"))
    del mortal.environment["DIE_IN"]
    assert mortal.repro() == ["export"]
    assert mortal.json("models/export/manifest.json")["parameters"]["quantize.effort"] == "fast"
    assert not list(mortal.root.glob("*/.*.partial"))


def test_a_killed_or_starved_run_by_hand_stores_nothing(mortal):
    def results():
        return [
            path for path in mortal.root.glob(".ptqflow/store/quantize/[0-9a-f]*") if path.is_dir()
        ]

    mortal.environment["DIE_IN"] = "by hand"
    mortal.run("python", "stages/quantize.py", ok=False)
    del mortal.environment["DIE_IN"]
    output = mortal.run(
        "python",
        "stages/quantize.py",
        ok=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)),
    )
    assert "Free space" in output and results() == []
    mortal.run("python", "stages/quantize.py")
    assert (results()[0] / "plan.json").exists()


def test_a_kill_between_the_two_renames_loses_nothing(tmp_path):
    (tmp_path / ".export.1234.partial/old").mkdir(parents=True)
    (tmp_path / ".export.1234.partial/old/model.onnx").write_text("earlier")
    clear_leftovers(tmp_path / "export")
    assert (tmp_path / "export/model.onnx").read_text() == "earlier"
