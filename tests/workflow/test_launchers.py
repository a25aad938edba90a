"""The launchers and sweepers that are extras."""

import tempfile
from pathlib import Path

import pytest
from projects import EVALUATE, POINTS

from ptqflow.data.files.text import read_yaml

pytestmark = pytest.mark.full

# Ray asks cloud metadata addresses as it starts, so it gets a network of loopback alone. Its
# processes end with their namespace.
ISOLATED = "unshare --map-root-user --net --pid --fork --kill-child --mount-proc".split()
LOOPBACK = "sh", "-c", 'ip link set lo up && "$@"', "sh"


def run_isolated(project, *command):
    # Its sockets need a short path, and it must find no other cluster's address or token.
    with tempfile.TemporaryDirectory() as folder:
        project.environment |= {
            "RAY_TMPDIR": folder,
            "HOME": folder,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        project.run(*ISOLATED, *LOOPBACK, *command, timeout=900)


def test_ray_gives_the_same_models(swept, cold):
    ray = "hydra/launcher=ray", "+hydra.launcher.ray.init.include_dashboard=false"
    run_isolated(cold, *EVALUATE, "-m", *POINTS, *ray)
    assert cold.models() == swept.models() and cold.stored() == swept.stored()
    assert len(cold.runs()) == 6


def test_a_sweep_outlives_a_node_of_its_cluster(swept, cold):
    run_isolated(cold, "python", str(Path(__file__).with_name("two_nodes.py")))
    seen = cold.json("seen.json")
    assert seen["stored_at_kill"] < 4 and seen["status"] == 0 and not seen["rebuilt"]
    assert seen["models"] == seen["again"] == swept.models() and cold.stored() == swept.stored()
    assert seen["runs"] == ["FINISHED"] * 6


def test_optuna_maximizes_the_score_on_the_tuning_data(project):
    settings = "data.tuning=data/fashion/calibration/3-dress", "tracking.enabled=false"
    project.run(*EVALUATE, "sweep=optuna", "hydra.sweeper.n_trials=3", *settings)
    figures = [point["figures"] for point in project.points()]
    best = read_yaml(project.sweep() / "optimization_results.yaml")["best_value"]
    assert len(figures) == 3 and best == max(entry["tuning_score"] for entry in figures)
    assert all(entry["tuning_score"] != entry["sqnr_db"] for entry in figures)
