"""Projects under real git, DVC and MLflow."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections import Counter
from pathlib import Path
from urllib.parse import quote

STARTUP = Path(__file__).with_name("startup")
EVALUATE = "python", "stages/evaluate.py"
POINTS = "quantize.method=minmax,mse", "quantize.per_channel=true,false"
SMALLER = {
    "max_calibration: 512": "max_calibration: 40",
    "max_evaluation: 5000": "max_evaluation: 100",
    "latency_runs: 100": "latency_runs: 20",
}


class Project:
    def __init__(self, root, library=None):
        self.root = root
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": f"{library or root / 'src'}{os.pathsep}{STARTUP}",
            "DVC_SITE_CACHE_DIR": str(root.parent / "dvc-site"),
            **{f"GIT_{who}_NAME": "Test" for who in ("AUTHOR", "COMMITTER")},
            **{f"GIT_{who}_EMAIL": "test@example.invalid" for who in ("AUTHOR", "COMMITTER")},
        }

    def run(self, *command, ok=True, **options):
        options |= {"cwd": self.root, "env": self.environment, "text": True}
        result = subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
        )
        assert (result.returncode == 0) == ok, result.stdout
        assert "Traceback" not in result.stdout
        return result.stdout

    def at_startup(self, code):
        """Run `code` at the start of each Python process that this project launches."""
        (hooks := self.root / "hooks").mkdir()
        (hooks / "sitecustomize.py").write_text((STARTUP / "sitecustomize.py").read_text() + code)
        self.environment["PYTHONPATH"] = f"{hooks}{os.pathsep}{self.environment['PYTHONPATH']}"

    def repro(self, *arguments):
        """The stages that ran."""
        output = self.run("dvc", "repro", *arguments)
        return [
            name for name in re.findall(r"Running stage '(\w+)'", output) if name != "configure"
        ]

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        (self.root / name).write_text(text.replace(old, new, 1))

    def json(self, name):
        return json.loads((self.root / name).read_text())

    def files(self, folder):
        return {path.name: path.read_bytes() for path in (self.root / folder).iterdir()}

    def shrink(self):
        for old, new in SMALLER.items():
            self.edit("params.yaml", old, new)

    def keep_images(self, folder, per_class):
        for class_folder in (self.root / folder).iterdir():
            for image in sorted(class_folder.iterdir())[per_class:]:
                image.unlink()

    def commit(self):
        self.run("git", "add", "-A")
        self.run("git", "commit", "-qm", "A result")

    def copy_to(self, root):
        return Project(Path(shutil.copytree(self.root, root)))

    def mlflow(self, address=None):
        from mlflow import MlflowClient

        return MlflowClient(address or f"sqlite:///{quote(str(self.root / 'mlflow.db'))}")

    def runs(self, address=None, experiment="ptqflow"):
        client = self.mlflow(address)
        return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])

    def stored(self):
        """How many results of each kind the store has."""
        entries = self.root.glob(".ptqflow/store/*/[0-9a-f]*")
        return Counter(entry.parent.name for entry in entries if entry.is_dir())

    def sweep(self):
        return max((self.root / ".ptqflow/sweeps").iterdir())

    def points(self):
        return [self.json(file)["point"] for file in sorted(self.sweep().glob("*/point.json"))]

    def models(self):
        return [p["hashes"]["quantized_model"] for p in self.points() if not p["error"]]


@contextlib.contextmanager
def serving(project, folder):
    """`mlflow server` on loopback, with its store in `folder`."""
    folder.mkdir(exist_ok=True)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = "mlflow server --backend-store-uri sqlite:///mlflow.db --host 127.0.0.1 --workers 1"
    server = subprocess.Popen(
        [*command.split(), "--port", str(port)],
        cwd=folder,
        env=project.environment | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"},
        start_new_session=True,
    )
    try:
        while True:
            assert server.poll() is None
            with contextlib.suppress(OSError):
                urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                break
            time.sleep(0.2)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
