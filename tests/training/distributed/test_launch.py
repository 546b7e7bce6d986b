"""Two real processes, talking over loopback."""

import json
import os
import socket
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pawl
from tests import tiny
from tests.processes import forked
from tests.projects import GATE_OFF, lines, manifest
from tests.serving import served, through
from tests.training.distributed import faults

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "MASTER_ADDR": "127.0.0.1",
}


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return str(free.getsockname()[1])


def environments():
    """What torchrun would set for two ranks, without the wait for it."""
    shared = ENVIRONMENT | {"WORLD_SIZE": "2", "MASTER_PORT": free_port()}
    return [shared | {"RANK": rank} for rank in "01"]


@contextmanager
def python(*arguments, environment):
    """A process from its start to its end, unlike a fork."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | environment, cwd=Path(__file__).parents[3], **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def endings(*processes):
    """Each one's exit code, output and errors."""
    outputs = [process.communicate(timeout=600) for process in processes]
    return [(process.returncode, *output) for process, output in zip(processes, outputs, strict=True)]


def launch(*command):
    first, second = environments()
    with forked(*command, environment=first) as leader, forked(*command, environment=second) as follower:
        return endings(leader, follower)


def test_two_ranks_give_the_gradient_of_one_sharded_or_not_and_with_one_of_them_idle(base, tmp_path):
    hybrid = tiny.save(tmp_path, "qwen3_5_text")
    (code, output, errors), second = launch("tests.training.distributed.gradients", base, hybrid)
    assert (code, second[0]) == (0, 0), errors + second[2]
    results = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert len(results) == 2 * 2 * 4
    assert [result for result in results if not (result["error"] < 1e-4 and result["loss"] < 1e-5)] == []
    assert all((result["weights"] < 0.9) == result["sharded"] for result in results)


def test_two_nodes_finish_a_run_that_one_process_resumes(project):
    settings = (project, "run.merge=false", "train.max_staleness=1")
    torchrun = "-m", "torch.distributed.run", f"--master-port={free_port()}", "--nnodes=2"
    command = "-m", "pawl", "train", *settings, "train.max_steps=10", "--json"
    with (
        python(*torchrun, "--node-rank=0", *command, environment=ENVIRONMENT) as leader,
        python(*torchrun, "--node-rank=1", *command, environment=ENVIRONMENT) as follower,
    ):
        first, second = endings(leader, follower)
    assert (first[0], second[0]) == (0, 0), first[2] + second[2]
    assert json.loads(first[1])["gate"]["verdict"] == "promoted"
    assert "Running on 2 ranks" in first[2] and second[1] == ""
    run = pawl.train(*settings, "train.max_steps=12", resume=True)
    assert [line["step"] for line in lines(run.run_dir / "metrics.jsonl")] == list(range(1, 13))
    assert [line["group"] for line in lines(run.run_dir / "rollouts.jsonl")[::8]] == list(range(48))
    assert max(line["logprob_gap"] for line in lines(run.run_dir / "metrics.jsonl")) < 1e-4


def test_each_rank_loads_the_user_s_loss_and_keeps_prompts_for_further_answers(project):
    (project.parent / "mine.py").write_text("def loss(logp): return logp, {'ones': logp * 0 + 1}")
    settings = (f"train.loss={project.parent}/mine.py:loss", "train.max_steps=1", "sampling.max_generations=16")
    settings += ("rewards.0.range=[0, 9]",)  # so that every group has failed
    first, second = launch("pawl", "train", project, *GATE_OFF, *settings)
    assert (first[0], second[0]) == (0, 0), first[2] + second[2]
    (line,) = lines(project.parent / "runs" / "config" / "metrics.jsonl")
    assert line["logged/ones"] == 1 and line["episodes"] > 32


def test_a_rank_that_dies_ends_the_job_with_a_message_and_a_checkpoint(project):
    command, (survivor, doomed) = ("pawl", "train", project, *GATE_OFF), environments()
    with (
        python("-m", *command, environment=survivor) as leader,
        forked(*command, environment=doomed, before=faults.die) as follower,
    ):
        first, second = endings(leader, follower)
    run_dir = project.parent / "runs" / "config"
    assert (first[0], second[0], "Traceback" in first[2]) == (1, -9, False)
    assert "Rank 1 has died" in first[2] and "Rank 1 has died" in manifest(run_dir)["reason"]
    assert [folder.name for folder in run_dir.glob("checkpoints/*")] == ["step-000002"]
    pawl.train(project, *GATE_OFF, resume=True)
    assert set(Counter(line["group"] for line in lines(run_dir / "rollouts.jsonl")).values()) == {8}


def test_a_signal_to_every_rank_lets_the_step_end_and_be_saved(project):
    command, ranks = ("pawl", "train", project, *GATE_OFF, "train.num_iterations=2"), environments()
    with (
        forked(*command, environment=ranks[0]) as leader,
        forked(*command, environment=ranks[1], before=partial(faults.terminate_both, leader.pid)) as follower,
    ):
        first, second = endings(leader, follower)
    assert (first[0], "told to stop" in second[2]) == (143, True), first[2] + second[2]
    assert [folder.name for folder in project.parent.glob("runs/config/checkpoints/*")] == ["step-000002"]


def test_a_sharded_base_takes_a_warm_start_trains_through_a_server_and_is_gated(project, base):
    (project.parent / "demos.csv").write_text("text,completion\n1 bird,Z\n2 birds,ZZ\n")
    warm_start = f"sft={{data: {project.parent}/demos.csv, max_steps: 2}}"
    settings = (warm_start, "train.shard_base=true", "train.max_staleness=1", "gate.guards.general_ability=5")
    with served(base, project.parent) as url:
        first, second = launch("pawl", "train", project, *through(url), *settings, "train.max_steps=10", "--json")
    assert (first[0], second[0]) == (0, 0), first[2] + second[2]
    assert Path(json.loads(first[1])["model"], "config.json").exists()
