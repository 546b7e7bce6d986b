from pawl.config.load import load_config


def test_paths_are_relative_to_the_file_and_in_overrides_to_the_current_folder(load, tmp_path):
    config = load("data: {train: a.csv}\nrewards: [{use: 'a.py:f'}]", "data.eval=b.csv", "rewards.1={use: 'b.py:g'}")
    assert (config.data.train, config.data.eval) == (f"{tmp_path}/project/a.csv", f"{tmp_path}/b.csv")
    assert [reward.use for reward in config.rewards] == [f"{tmp_path}/project/a.py:f", f"{tmp_path}/b.py:g"]


def test_a_schema_file_is_relative_to_the_config_and_an_inline_schema_is_left_alone(load, tmp_path):
    config = load("rewards: [{use: json, schema: a.json}, {use: json, schema: {type: object}}]")
    assert [reward.json_schema for reward in config.rewards] == [f"{tmp_path}/project/a.json", {"type": "object"}]
    assert load_config(config) == config


def test_the_run_is_named_after_the_file_and_kept_beside_it(load, tmp_path):
    assert load().run_dir == tmp_path / "project/runs/job"
    assert load("", "run.name=v8").run_dir == tmp_path / "project/runs/v8"
    assert load_config({"model": {"name": "a/b"}}).run_dir == tmp_path / "runs/run"


def test_a_tilde_is_the_home_folder(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert load("run: {dir: ~/out}").run_dir == tmp_path / "home/out"


def test_hub_names_are_left_alone_unless_such_a_folder_exists(load, tmp_path):
    config = load("data: {train: 'hf://owner/rows'}")
    assert (config.model.name, config.data.train) == ("owner/tiny", "hf://owner/rows")
    (tmp_path / "project/owner/tiny").mkdir(parents=True)
    assert load().model.name == f"{tmp_path}/project/owner/tiny"


def test_a_missing_model_folder_or_chat_template_is_refused(refusal, tmp_path):
    message = refusal("model: {name: ./tiny, chat_template: chat.jinja}")
    assert f"no folder {tmp_path}/project/tiny" in message
    assert f"no file {tmp_path}/project/chat.jinja" in message
