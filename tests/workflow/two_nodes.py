"""Run a sweep on a Ray head and a second node, kill that node midway, and run the sweep again.

Start it in a project's folder, inside a network namespace that has only loopback. It writes what
it saw to seen.json.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent))
from projects import EVALUATE, POINTS, Project, serving

ADDRESS = "127.0.0.1:6390"
NODE = "ray start --block --num-cpus=1 --node-ip-address=127.0.0.1 --object-store-memory=100000000"
LAUNCHER = (
    "hydra/launcher=ray",
    f"hydra.launcher.ray.init.address={ADDRESS}",
    "+hydra.launcher.ray.init.object_store_memory=null",
)


def wait_for(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline and all(own.poll() is None for own in started)
        time.sleep(0.05)


def start(*command):
    started.append(subprocess.Popen(command, env=project.environment, stdout=sys.stderr))
    return started[-1]


def has_cpus(count):
    status = subprocess.run(
        ["ray", "status", "--address", ADDRESS], env=project.environment, capture_output=True
    )
    return f"/{count}.0 CPU".encode() in status.stdout


def is_quantizing(node):
    """Whether one of its workers has the lock of a result that is not there yet."""
    locks = (
        Path(file.path)
        for process in psutil.Process(node.pid).children(recursive=True)
        if process.name().startswith("ray::")
        for file in process.open_files()
    )
    return any(
        lock.parent.name == "quantize" and not lock.with_suffix("").exists() for lock in locks
    )


def built():
    return {
        str(path): path.stat().st_mtime_ns for path in Path(".ptqflow/store").glob("*/*/stage.json")
    }


project, started = Project(Path.cwd()), []
project.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # Ray's switch for any cluster.
project.run("ray", "get-auth-token", "--generate")
with serving(project, Path.cwd().parent / "server") as server:
    project.environment["MLFLOW_TRACKING_URI"] = server
    start(
        *NODE.split(), "--head", "--port=6390", "--include-dashboard=false", "--disable-usage-stats"
    )
    wait_for(lambda: has_cpus(1))
    second = start(*NODE.split(), f"--address={ADDRESS}")
    wait_for(lambda: has_cpus(2))
    sweep = start(*EVALUATE, "-m", *POINTS, *LAUNCHER)
    wait_for(lambda: is_quantizing(second))
    for process in [*psutil.Process(second.pid).children(recursive=True), second]:
        os.kill(process.pid, signal.SIGKILL)
    seen = {"stored_at_kill": project.stored()["quantize"], "status": sweep.wait()}
    seen["models"], before = project.models(), built()
    project.run(*EVALUATE, "-m", *POINTS, *LAUNCHER)
    seen |= {"again": project.models(), "rebuilt": built() != before}
    seen["runs"] = [run.info.status for run in project.runs(server)]
Path("seen.json").write_text(json.dumps(seen))
