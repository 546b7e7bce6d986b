from tests.faults import FAULTS, ROOT, SOURCE, edited

EDITS = [edit for fault in FAULTS.values() for edit in fault["edits"]]


def test_each_fault_s_edits_still_apply_and_name_a_test_that_exists():
    def count(path, text):
        return path.read_text(encoding="utf-8").count(text)

    stale = [f"{edit['file']}: {edit['old']}" for edit in EDITS if count(SOURCE / edit["file"], edit["old"]) != 1]
    for file, name in {tuple(edit["test"].partition("[")[0].split("::")) for edit in EDITS}:
        stale += [] if count(ROOT / file, f"def {name}(") else [f"{file}: {name}"]
    assert not stale, "\n".join(["Update tests/faults.toml, and run `python -m tests.faults NAME`.", *stale])
    for edit in EDITS:
        compile(edited(edit), edit["file"], "exec")
