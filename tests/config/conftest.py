import pytest

from pawl.config.load import load_config
from pawl.errors import InputError


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads `project/job.yaml` from the folder above it. Unless the text names a model, a last line does."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path)

    def load(text="", *overrides):
        model = "" if "model:" in text else "\nmodel: {name: owner/tiny}\n"
        (tmp_path / "project/job.yaml").write_text(text + model)
        return load_config("project/job.yaml", overrides)

    return load


@pytest.fixture
def refusal(load):
    def refusal(text="", *overrides):
        with pytest.raises(InputError) as caught:
            load(text, *overrides)
        return str(caught.value)

    return refusal
