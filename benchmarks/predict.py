"""`pawl predict` beside batched `transformers.generate`, each in a process of its own, and its memory on longer files.

Both answer greedily with the same model: pawl with the adapter, and `transformers` with that merged into the weights.
`transformers` gets its prompts sorted by length, at the batch size that was fastest on a part of them.
"""

import argparse
import json
import random
import re
import tempfile
import time
from pathlib import Path

from benchmarks.child import run_python

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZES = (32, 64, 128, 256)

_GUESTS = ("Ana", "Ben", "Chloe", "Dev", "Elif", "Farid", "Greta", "Hugo", "Ines", "Jon", "Kemi", "Luis")
_CITIES = ("Lisbon", "Oslo", "Cairo", "Lima", "Osaka", "Dublin", "Quito", "Perth", "Accra", "Riga")
_REQUESTS = (
    "Book {nights} nights in {city} for {guest}.",
    "Hi, this is {guest}. I fly from {other} to {city} and stay {nights} nights.",
    "Could you find {guest} a hotel for {nights} nights? The fair is in {city}, not {other}.",
)
_EXTRACTION = {
    "system": "Extract the booking as JSON, with guest, city and nights.",
    "prompt": [
        {"role": "user", "content": "Put Tom up in Paris for 2 nights."},
        {"role": "assistant", "content": '{"guest": "Tom", "city": "Paris", "nights": 2}'},
        {"role": "user", "content": "{{ text }}"},
    ],
}
WORKLOADS = ("labels", "extraction", "bare")


def bookings(count):
    choose, requests = random.Random(0), {}
    while len(requests) < count:
        city, other = choose.sample(_CITIES, 2)
        details = {"guest": choose.choice(_GUESTS), "city": city, "other": other, "nights": choose.randint(2, 30)}
        requests[choose.choice(_REQUESTS).format(**details)] = None
    return [{"text": request} for request in requests]


def prepare(workload, model, count, folder):
    """A run of one step, which carries the templates, and a file of distinct rows for it."""
    import pawl

    if workload == "labels":
        config = pawl.init("tickets", folder)
        rows = [json.loads(line) for line in (folder / "tickets.jsonl").read_text().splitlines()[:count]]
    else:
        rows = bookings(count)
        config = {
            "data": _EXTRACTION if workload == "extraction" else {"prompt": "{{ text }}"},
            "rewards": [{"use": "length", "max": 60}],
            "sampling": {"max_completion_length": 32},
        }
    brief = ["train={max_steps: 1, prompts_per_step: 2, audit: false}", "gate.enabled=false", "data.eval_size=0"]
    run = pawl.train(config, *brief, f"model.name={model}", f"run.dir={folder}/run", "run.eval_steps=0", rows=rows[:8])
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return run.run_dir, folder / "rows.jsonl"


def with_pawl(run, file):
    import pawl

    predict, started = pawl.predict, time.perf_counter()
    output = predict(run, file, output=file.with_name("answers.jsonl"), overwrite=True).output
    seconds = time.perf_counter() - started
    # Linux's own figure, as that of `getrusage` starts from the parent's.
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    with output.open() as lines:
        return {"seconds": seconds, "peak_kb": peak, "answers": [json.loads(line)["completion"] for line in lines]}


def with_transformers(run, file):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from pawl.data.readers import read_records
    from pawl.model.hardware import choose_device, choose_dtype
    from pawl.runs.saved_model import read_note
    from pawl.runs.saved_prompts import SavedPrompts

    note, device, started = read_note(run / "model"), choose_device("auto"), time.perf_counter()
    tokenizer = AutoTokenizer.from_pretrained(run / "model", padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(run / "model", dtype=choose_dtype("auto", device), device_map=device)
    conversations = [list(row.messages) for row in map(SavedPrompts(note).row, read_records(file))]
    prompts = tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
    loading, limit = time.perf_counter() - started, note["sampling"]["max_completion_length"]

    def answer(indices, size):
        started, answers = time.perf_counter(), {}
        indices = sorted(indices, key=lambda index: len(prompts[index]))
        for first in range(0, len(indices), size):
            part = indices[first : first + size]
            batch = tokenizer.pad({"input_ids": [prompts[index] for index in part]}, return_tensors="pt").to(device)
            tokens = model.generate(**batch, do_sample=False, max_new_tokens=limit)[:, batch["input_ids"].shape[1] :]
            answers |= zip(part, tokenizer.batch_decode(tokens, skip_special_tokens=True), strict=True)
        return time.perf_counter() - started, answers

    middling = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))[len(prompts) // 3 :]
    best = min(BATCH_SIZES, key=lambda size: answer(middling[:size], size)[0] / len(middling[:size]))
    seconds, answers = answer(range(len(prompts)), best)
    in_order = [answers[index] for index in range(len(prompts))]
    return {"seconds": loading + seconds, "batch_size": best, "answers": in_order}


def measure(side, run, file):
    return json.loads(run_python(["-m", "benchmarks.predict", "--side", side, str(run), str(file)]).splitlines()[-1])


def speed(workload, model, count, folder):
    run, file = prepare(workload, model, count, folder)
    ours, theirs = measure("pawl", run, file), measure("transformers", run, file)
    same = sum(one == other for one, other in zip(ours["answers"], theirs["answers"], strict=True))
    cells = f"{ours['seconds']:.0f}", f"{theirs['seconds']:.0f}", theirs["batch_size"]
    return [workload, *cells, f"{theirs['seconds'] / ours['seconds']:.1f}", f"{same:,} of {len(ours['answers']):,}"]


def memory(counts, folder):
    """On a tiny model, so that many rows take little time and the weights hide nothing. Each row has 1 KB."""
    from tests import tiny

    model = tiny.save(folder / "tiny")
    (model / "pawl.json").write_text(json.dumps({"sampling": {"max_completion_length": 2}}))
    for count in counts:
        with (folder / "long.jsonl").open("w") as file:
            file.writelines(json.dumps({"prompt": f"Row {row}", "more": "x" * 1000}) + "\n" for row in range(count))
        peak = measure("pawl", model, folder / "long.jsonl")["peak_kb"]
        yield [f"{count:,}", f"{(folder / 'long.jsonl').stat().st_size / 1e6:.0f}", f"{peak / 1000:.0f}"]


def show(header, rows):
    for row in (header, ["---"] * len(header)):
        print(f"| {' | '.join(row)} |")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--memory", nargs="*", type=int, default=[1000, 10_000, 100_000], metavar="ROWS")
    parser.add_argument("--side", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    if options.side:
        side, run, file = options.side
        print(json.dumps({"pawl": with_pawl, "transformers": with_transformers}[side](Path(run), Path(file))))
        return
    with tempfile.TemporaryDirectory() as name:
        rows = [speed(one, options.model, options.rows, Path(name, one)) for one in options.workloads]
        show(["Workload", "pawl, s", "`generate`, s", "Its batch", "Times faster", "Same answers"], rows)
        show(["Rows", "File, MB", "Peak memory, MB"], memory(options.memory, Path(name)))


if __name__ == "__main__":
    main()
