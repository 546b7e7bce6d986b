"""Real processes under torchrun, talking over loopback."""

import json
import os
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pawl
from tests import tiny
from tests.projects import GATE_OFF, lines, manifest

ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


def torchrun(*command, nodes=1, ranks_each=1, environments=None):
    """Each node's exit code and output."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}", f"--nnodes={nodes}"]
    with ExitStack() as stack:
        processes = []
        for node, own in enumerate(environments or [{}] * nodes):
            launcher = [
                "-m",
                "torch.distributed.run",
                *meeting,
                f"--node-rank={node}",
                f"--nproc-per-node={ranks_each}",
            ]
            process = subprocess.Popen(
                [sys.executable, *launcher, "-m", *map(str, command)],
                env=ENVIRONMENT | own,
                cwd=Path(__file__).parents[2],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.terminate)
            processes.append(process)
        outputs = [process.communicate(timeout=600) for process in processes]
        return [(process.returncode, *output) for process, output in zip(processes, outputs, strict=True)]


def test_two_ranks_give_the_gradient_of_one_sharded_or_not_and_with_one_of_them_idle(base, tmp_path):
    hybrid = tiny.save(tmp_path, "qwen3_5_text")
    ((code, output, errors),) = torchrun("tests.ranks.gradients", base, hybrid, ranks_each=2)
    assert code == 0, errors
    results = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert len(results) == 2 * 2 * 4
    assert [result for result in results if not (result["error"] < 1e-4 and result["loss"] < 1e-5)] == []
    assert all((result["weights"] < 0.9) == result["sharded"] for result in results)


def test_two_nodes_finish_a_run_that_one_process_resumes(project):
    settings = (project, "run.merge=false", "train.max_staleness=1")
    first, second = torchrun("pawl", "train", *settings, "train.max_steps=10", "--json", nodes=2)
    assert (first[0], second[0]) == (0, 0), first[2] + second[2]
    assert json.loads(first[1])["gate"]["verdict"] == "promoted"
    assert "Running on 2 ranks" in first[2] and second[1] == ""
    run = pawl.train(*settings, "train.max_steps=12", resume=True)
    assert [line["step"] for line in lines(run.run_dir / "metrics.jsonl")] == list(range(1, 13))
    assert [line["group"] for line in lines(run.run_dir / "rollouts.jsonl")[::8]] == list(range(48))
    assert max(line["logprob_gap"] for line in lines(run.run_dir / "metrics.jsonl")) < 1e-4


def test_a_rank_that_dies_ends_the_job_with_a_message_and_a_checkpoint(project, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "if os.environ.get('RANK') == '1':\n"
        "    from pawl.learn.backprop import LocalBackprop as B\n"
        "    run, lives = B.run, iter([True] * 2)\n"
        "    B.run = lambda *given: run(*given) if next(lives, False) else os.kill(os.getpid(), 9)\n"
    )
    doomed = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    first, second = torchrun("pawl", "train", project, *GATE_OFF, nodes=2, environments=[{}, doomed])
    run_dir = project.parent / "runs" / "config"
    assert first[0] != 0 != second[0]
    assert "Rank 1 has died" in first[2] and "Rank 1 has died" in manifest(run_dir)["reason"]
    assert [folder.name for folder in run_dir.glob("checkpoints/*")] == ["step-000002"]
    pawl.train(project, *GATE_OFF, resume=True)
    assert set(Counter(line["group"] for line in lines(run_dir / "rollouts.jsonl")).values()) == {8}
