import json

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

import pawl
from pawl.commands.project import EXAMPLES
from pawl.config.load import dump_config, load_config


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_names_a_schema_that_it_fits_as_written_and_in_full(example, tmp_path):
    config = pawl.init(example, tmp_path)
    schema = json.loads((tmp_path / config.read_text().splitlines()[0].partition("$schema=")[2]).read_text())
    Draft202012Validator.check_schema(schema)
    for text in (config.read_text(), dump_config(load_config(config))):
        Draft202012Validator(schema).validate(YAML(typ="safe").load(text))


@pytest.mark.parametrize(
    "mistake",
    [
        {"train": {"learning_rat": 1}},
        {"train": {"loss_type": "ppo"}},
        {"rewards": [{"use": "exact_match", "colum": "a"}]},
        {"env": {"use": "dialogue", "opens": "nobody"}},
    ],
)
def test_the_schema_finds_mistakes(mistake):
    assert not Draft202012Validator(pawl.schema()).is_valid({"model": {"name": "m"}} | mistake)
