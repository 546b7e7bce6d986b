from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def public_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public test data is not beside this checkout")
    return folder


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A tiny Llama on disk, stored in bfloat16 as real ones are."""
    from tests import tiny

    return tiny.save(tmp_path_factory.mktemp("base"))


@pytest.fixture
def in_float32(monkeypatch):
    """`pawl sample` picks the machine's fastest dtype, in which near ties between tokens can fall the other way."""
    import torch

    monkeypatch.setattr("pawl.model.hardware.choose_dtype", lambda *_: torch.float32)


@pytest.fixture
def no_pauses(monkeypatch):
    """Between the tries of a request."""
    for name in ("_BACK_OFF", "_RATE_LIMITED"):
        monkeypatch.setattr(f"pawl.endpoint.{name}", lambda _: 0)


@pytest.fixture
def project(base, tmp_path):
    """The config file of a task that the tiny model learns in a few steps."""
    from tests.projects import write_project

    return write_project(tmp_path, base)


@pytest.fixture
def trained(promoted_run):
    """A finished, promoted run. Tests must not change it, but for what `pawl gate` records."""
    looks = promoted_run.run_dir / "looks.json"
    before = looks.read_bytes()
    yield promoted_run
    looks.write_bytes(before)
    (promoted_run.run_dir / "gates.jsonl").unlink(missing_ok=True)


@pytest.fixture(scope="session")
def promoted_run(base, tmp_path_factory):
    import pawl
    from tests.projects import write_project

    return pawl.train(write_project(tmp_path_factory.mktemp("trained"), base))
