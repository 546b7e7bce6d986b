import json
import shlex
import shutil
import socket
from dataclasses import replace

import pytest
import torch
from huggingface_hub import ModelCard, constants
from typer.testing import CliRunner

import pawl
from pawl.cli.main import app
from pawl.config.load import load_config
from pawl.evaluation.guards import Guard
from pawl.evaluation.verdict import Disagreement, Hacking
from pawl.runs.folder import RunFolder
from pawl.runs.hub import check_push, push_run
from tests.hub import TOKEN, Repo, serving

REPO = "me/tuned"


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    with serving(monkeypatch, tmp_path) as hub:
        yield hub


@pytest.fixture
def run(trained, tmp_path):
    return RunFolder(shutil.copytree(trained.run_dir, tmp_path / "a run"))


@pytest.fixture
def refused(run):
    """With all that a verdict can quote from the user's files."""
    verdict, veto = run.read_verdict(), "90% of the prompts got the answer 'a private answer'."
    row = Disagreement("/home/someone/rows.jsonl:3", "a private prompt", "a private answer", "another", 1.0, -1.0)
    changes = {"reasons": (veto,), "guards": {"same_answer": Guard(False, 0.1, 0.9, 0.8, veto)}}
    types = {"<script>|[a](b)\n# c": verdict.metrics["reward"]}
    shutil.rmtree(run.model)
    run.write_verdict(
        replace(verdict, verdict="rejected", hacking=Hacking("reward", (row,)), types=types, **changes), ()
    )
    return run


def pushable(folder):
    """All but the hashes of the rows that it was trained on."""
    names = {file.name for file in folder.iterdir()}
    names.remove("trained_on.txt")
    return names


def config(run, *overrides):
    return load_config(run.config, [f"run.dir={run.path}", f"run.push_to_hub={REPO}", *overrides])


def card(hub):
    return hub.repos[REPO].files["README.md"].decode()


def everything(hub):
    return b"".join(hub.repos[REPO].files.values()).decode(errors="ignore")


def test_a_promoted_model_is_pushed_privately_in_one_commit_and_works_from_there(hub, run, tmp_path, in_float32):
    assert push_run(config(run)) == f"{hub.url}/{REPO}"
    assert (hub.repos[REPO].private, hub.repos[REPO].commits) == (True, 1)
    assert set(hub.repos[REPO].files) == pushable(run.model) | {"README.md"}
    answers = pawl.sample(hub.download(REPO, tmp_path / "copy"), "3 fish")
    assert answers == replace(pawl.sample(run.model, "3 fish"), base=None)


def test_by_its_hub_name_a_merged_model_has_its_templates_and_its_float32(hub, run, tmp_path, monkeypatch, caplog):
    merged = pawl.export(run.path, tmp_path / "wide", dtype="float32", push=REPO).path
    snapshot = tmp_path / "cache/models--me--tuned/snapshots" / ("0" * 40)
    snapshot.parent.mkdir(parents=True)
    hub.download(REPO, snapshot)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("pawl.model.hardware.choose_dtype", lambda name, _: getattr(torch, name, torch.bfloat16))
    caplog.set_level("INFO", "pawl")
    assert pawl.sample(REPO, "3 fish") == replace(pawl.sample(merged, "3 fish"), base=None)
    assert f"{REPO}: float32 on" in caplog.text


def test_a_token_that_the_hub_repeats_is_masked(hub, run, monkeypatch):
    monkeypatch.setattr(hub, "answer", lambda *_: (403, {"error": f"{TOKEN} has expired"}))
    with pytest.raises(pawl.InputError, match=r"\(\*\*\* has expired"):
        check_push(config(run))


def test_train_checks_the_token_before_it_starts_and_pushes_at_its_end(hub, project, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(pawl.InputError, match=r"run\.push_to_hub"):
        patch.setenv("HF_TOKEN", "hf_wrong")
        pawl.train(project, f"run.push_to_hub={REPO}")
    assert not (project.parent / "runs").exists()
    pawl.train(project, f"run.push_to_hub={REPO}")
    assert "**promoted**" in card(hub)


def test_the_card_carries_the_gate_s_evidence(hub, run):
    push_run(config(run))
    result = run.read_verdict().metrics["reward"]
    assert "**promoted**" in card(hub)
    assert f"| {result.before:.3f} | {result.after:.3f} | {result.gain:+.3f} | {result.low:+.3f} to" in card(hub)
    assert "cannot reveal reward hacking" in card(hub)


@pytest.mark.parametrize("adapter", [False, True])
def test_no_local_path_or_token_is_pushed(hub, run, base, adapter):
    (run.model / ".env").write_text(TOKEN)
    (run.adapter / "notes.txt").write_text(TOKEN)
    pawl.export(run.path, push=REPO, adapter=adapter)
    assert str(base.parent) not in everything(hub)
    assert TOKEN not in everything(hub)
    assert ModelCard(card(hub)).data.base_model is None


def test_a_base_on_the_hub_is_named_with_how_it_was_held(hub, run):
    for file, change in (
        (run.adapter / "adapter_config.json", {"base_model_name_or_path": "maker/small"}),
        (run.adapter / "pawl.json", {"base": {"name": "maker/small", "quantize": "4bit"}}),
    ):
        file.write_text(json.dumps(json.loads(file.read_text()) | change))
    exported = pawl.export(run.path, push=REPO, adapter=True)
    data = ModelCard(card(hub)).data
    assert (data.base_model, data.base_model_relation, data.library_name) == ("maker/small", "adapter", "peft")
    assert "held in 4bit" in card(hub)
    assert "--quantization bitsandbytes" in exported.serve


def test_an_adapter_pushed_without_its_base_s_name_says_what_it_lacks(hub, run, tmp_path):
    pawl.export(run.path, push=REPO, adapter=True)
    with pytest.raises(pawl.InputError, match="does not name its base"):
        pawl.sample(hub.download(REPO, tmp_path / "copy"), "3 fish")


def test_a_model_that_the_gate_refused_is_not_pushed_by_a_run(hub, refused):
    assert push_run(config(refused)) is None
    assert push_run(config(refused, "gate.enabled=false")) is None
    assert not hub.repos


@pytest.mark.parametrize("adapter", [False, True])
def test_export_pushes_a_refused_model_with_the_verdict_and_without_the_user_s_rows(hub, refused, tmp_path, adapter):
    exported = pawl.export(refused.path, tmp_path / "out", adapter=adapter)
    shutil.rmtree(refused.path)
    pawl.export(exported.path, push=REPO, adapter=adapter)
    assert "**rejected**" in card(hub)
    assert r"The guard same\_answer vetoed it." in card(hub)
    assert r"| reward, type \<script\>\|\[a\](b) \# c |" in card(hub)
    assert "a private" not in everything(hub)
    assert "/home/someone" not in everything(hub)


def test_with_the_gate_off_the_adapter_is_pushed_and_claims_nothing(hub, run):
    shutil.rmtree(run.model)
    (run.path / "gate.json").unlink()
    assert push_run(config(run)) is None
    push_run(config(run, "gate.enabled=false", "run.hub_private=false"))
    assert "adapter_model.safetensors" in hub.repos[REPO].files
    assert "has not judged" in card(hub)
    assert not hub.repos[REPO].private


def test_a_checkpoint_does_not_borrow_its_run_s_verdict_or_bring_its_optimiser(hub, run):
    pawl.export(next(run.checkpoints.glob("step-*")), push=REPO, adapter=True)
    assert "has not judged" in card(hub)
    assert "optimizer.safetensors" not in hub.repos[REPO].files


def test_the_champion_of_several_rounds_is_pushed_with_its_own_round_s_verdict(hub, project):
    improved = pawl.improve(project, "run.merge=false", rounds=1)
    push_run(config(RunFolder(improved.run_dir)))
    assert "**promoted**" in card(hub)
    assert "before round 1 of pawl improve" in card(hub)


def test_a_push_removes_an_earlier_model_s_files_and_no_others(hub, run):
    others = {"LICENSE": b"", "model/data.json": b"", "model.gguf": b"", "model-results.json": b""}
    earlier = ("model-00001-of-00002.safetensors", "special_tokens_map.json", "additional_chat_templates/rag.jinja")
    hub.repos[REPO] = Repo(private=True, files=others | dict.fromkeys(earlier, b""))
    pawl.export(run.path, push=REPO, adapter=True)
    pawl.export(run.path, push=REPO)
    assert set(hub.repos[REPO].files) == pushable(run.model) | {"README.md", *others}


@pytest.mark.parametrize(("stage", "merged"), [("create", True), ("/blob", False), ("/commit/", True)])
def test_a_failed_push_loses_nothing_and_its_advice_pushes_again(hub, run, stage, merged):
    if not merged:
        shutil.rmtree(run.model)
    before = {file: file.read_bytes() for file in run.path.rglob("*") if file.is_file()}
    hub.refuses = stage
    with pytest.raises(pawl.RunError, match="Out of storage") as failure:
        push_run(config(run))
    assert before == {file: file.read_bytes() for file in run.path.rglob("*") if file.is_file()}

    hub.refuses = None
    again = CliRunner().invoke(app, [*shlex.split(str(failure.value).splitlines()[-1])[1:], "--json"])
    assert json.loads(again.stdout)["url"] == f"{hub.url}/{REPO}"
    assert ("model.safetensors" in hub.repos[REPO].files) == merged
    assert "**promoted**" in card(hub)


def scoped(owner, *permissions):
    return {"role": "fineGrained", "fineGrained": {"scoped": [{"entity": {"name": owner}, "permissions": permissions}]}}


@pytest.mark.parametrize(
    ("repo", "access"),
    [(REPO, {"role": "write"}), ("team/x", {"role": "write"}), ("lab/x", scoped("lab", "repo.write"))],
)
def test_checking_a_good_token_creates_nothing(hub, run, repo, access):
    hub.access = access
    check_push(config(run, f"run.push_to_hub={repo}"))
    assert not hub.repos


@pytest.mark.parametrize(
    ("repo", "token", "access", "message"),
    [
        ("tuned", TOKEN, {}, "Write it as owner/name"),
        ("me/a b", TOKEN, {}, "Write it as owner/name"),
        (REPO, "", {}, "needs a token. Set HF_TOKEN"),
        (REPO, "hf_revoked", {}, "answered 401 .*Set HF_TOKEN"),
        (REPO, TOKEN, {"role": "read"}, "cannot create repositories under me"),
        (REPO, TOKEN, scoped("me", "repo.content.read"), "cannot create"),
        (REPO, TOKEN, scoped("lab", "repo.write"), "cannot create"),
        ("stranger/x", TOKEN, {}, "cannot create repositories under stranger"),
        ("readers/x", TOKEN, {}, "cannot create"),
        ("stranger/theirs", TOKEN, {}, "answered 403"),
        ("me/open", TOKEN, {}, "public already"),
    ],
)
def test_a_push_that_would_fail_is_refused_before_training(hub, run, monkeypatch, repo, token, access, message):
    hub.repos |= {"stranger/theirs": Repo(private=False, writable=False), "me/open": Repo(private=False)}
    hub.access |= access
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(pawl.InputError, match=f"run.push_to_hub .*{message}"):
        check_push(config(run, f"run.push_to_hub={repo}"))


def test_a_hub_that_never_answers_does_not_hang_the_check(run, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr("pawl.runs.hub.TIMEOUT", 0.1)
        with pytest.raises(pawl.InputError, match="timed out"):
            check_push(config(run))


def test_a_repository_made_public_during_the_run_is_not_pushed_to(hub, run):
    hub.repos[REPO] = Repo(private=False)
    with pytest.raises(pawl.RunError, match="public already"):
        push_run(config(run))
    assert not hub.repos[REPO].files


def test_export_checks_the_token_before_it_merges(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "")
    with pytest.raises(pawl.InputError, match="--push"):
        pawl.export(run.path, tmp_path / "out", push=REPO)
    assert not (tmp_path / "out").exists()


def test_without_a_folder_export_pushes_only_what_is_there(hub, refused, base):
    for model, options, message in (
        (refused.path, {}, "Give a folder to write to"),
        (refused.path, {"push": REPO}, "Give DIR to merge into"),
        (base, {"push": REPO}, "Give a run folder or an adapter"),
    ):
        with pytest.raises(pawl.InputError, match=message):
            pawl.export(model, **options)
    assert not hub.repos
