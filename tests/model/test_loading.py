import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from pawl.config.schema import ModelConfig
from pawl.errors import InputError
from pawl.model import loading
from tests import tiny


@pytest.fixture
def folder(base, tmp_path):
    return shutil.copytree(base, tmp_path / "model")


def load(folder, **settings):
    return loading.load_model(ModelConfig(name=str(folder), **settings), torch.device("cpu"), torch.float32)


def amend(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def test_weights_that_are_missing_or_do_not_fit_are_not_made_up(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["lm_head.weight"]  # as in a reward model's files
    save_file(weights | {"model.norm.weight": torch.ones(3)}, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"no weights that fit lm_head.weight \(2 such"):
        load(folder)


def test_a_head_that_is_tied_to_the_embeddings_is_not_missing(tmp_path):
    model = load(tiny.save(tmp_path, tie_word_embeddings=True))
    assert model.lm_head.weight is model.get_input_embeddings().weight


def test_damaged_files_are_bad_input(folder):
    (weights := folder / "model.safetensors").write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(InputError, match="Cannot load"):
        load(folder)
    amend(folder / "config.json", hidden_size="wide")
    with pytest.raises(InputError, match=r"Cannot load.*hidden_size"):
        load(folder)


def test_a_pickle_is_not_read_from_a_folder_that_pawl_wrote(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    load(folder)
    (folder / loading.NOTE_FILE).write_text("{}")
    with pytest.raises(InputError, match=r"no file named model\.safetensors"):
        load(folder)


def test_an_adapter_beside_the_weights_is_not_loaded_into_the_base(folder):
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="holds an adapter"):
        load(folder)


@pytest.mark.parametrize("options", [{}, *({"trust_remote_code": value} for value in (False, "false", "no", None))])
def test_a_model_s_own_code_runs_only_if_it_is_trusted(folder, options):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w').close()")
    amend(folder / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config"})
    with pytest.raises(InputError, match="trust_remote_code"):
        load(folder, init_kwargs=options)
    assert not (folder / "ran").exists()


def test_a_mistral_model_keeps_its_chat_template_where_mistral_common_is_installed(folder, monkeypatch):
    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    amend(folder / "config.json", model_type="mistral")
    (folder / "tekken.json").write_text("{}")
    assert loading.load_tokenizer(ModelConfig(name=str(folder))).chat_template == tiny.CHAT_TEMPLATE


@pytest.mark.parametrize("subfolder", ["", "small/chat"])
def test_a_hub_model_is_pinned_to_the_commit_that_was_read(tmp_path, subfolder):
    repo, commit = tmp_path / "models--maker--small", "a" * 40
    for file, text in ((repo / "refs/main", commit), (repo / "snapshots" / commit / subfolder / "config.json", "{}")):
        file.parent.mkdir(parents=True)
        file.write_text(text)
    settings = ModelConfig(name="maker/small", init_kwargs={"cache_dir": str(tmp_path), "subfolder": subfolder})
    assert loading.resolved_revision(settings) == commit
