import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder

from tests.projects import GATE_OFF

ROOT = Path(__file__).parents[1]


def test_the_wheel_alone_can_start_a_project_and_train_it(base, tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    small = [f"model.name={base}", "train.max_steps=1", "run.eval_steps=0", *GATE_OFF]
    script = (
        f"import pawl; assert pawl.__file__.startswith({str(site)!r}); "
        f"pawl.train(pawl.init('tickets', 'mine'), *{small})"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    assert (site / "pawl/py.typed").exists()
    assert (tmp_path / "mine/runs/tickets/report.html").exists()
