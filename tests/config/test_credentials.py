import pytest

from pawl.config.section import is_credential, may_be_credential


@pytest.mark.parametrize(
    "name", ["token", "use_auth_token", "hub_token", "X-API-Key", "Authorization", "client_secret"]
)
def test_a_credential_is_refused_everywhere(name):
    assert is_credential(name) and may_be_credential(name)


@pytest.mark.parametrize(
    ("name", "doubtful"), [("secret", True), ("answer_key", True), ("pad_token", False), ("monkey", False)]
)
def test_a_game_may_have_a_secret_and_a_tokenizer_its_tokens(name, doubtful):
    assert (is_credential(name), may_be_credential(name)) == (False, doubtful)
