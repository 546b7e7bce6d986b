import pawl
from tests.projects import lines
from tests.serving import served, through


def test_a_run_through_a_server_learns_and_is_promoted(base, project):
    with served(base, project.parent) as url:
        result = pawl.train(project, *through(url), "run.merge=false")
    metrics = lines(result.run_dir / "metrics.jsonl")
    assert result.verdict.promoted
    assert max(line["logprob_gap"] for line in metrics) < 1e-4
    assert [line["policy_version"] for line in lines(result.run_dir / "rollouts.jsonl")][::32] == list(range(8))
    assert not (result.run_dir.parent / ".adapters").exists()
