"""How often `use: math` gives the result that math-verify's own tests expect.

    python -m benchmarks.math_cases PATH/TO/Math-Verify [--show]

The cases are read from a checkout of huggingface/Math-Verify, whose test files this imports.
"""

import argparse
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path

from pawl.rewards.final_answer import final_expression
from pawl.rewards.symbolic import is_equal, read_reference


def cases(checkout: Path) -> Iterator[dict]:
    sys.path.insert(0, str(checkout))  # its test files import each other
    for file in sorted(checkout.glob("tests/test_*.py")):
        for test in runpy.run_path(str(file)).values():
            for mark in getattr(test, "pytestmark", ()):
                names = [name.strip() for name in mark.args[0].split(",")] if mark.name == "parametrize" else []
                if {"gold", "pred", "expected"} <= set(names):
                    yield from (dict(zip(names, values, strict=True)) for values in mark.args[1])


def is_paid(reference: str, answer: str) -> bool:
    try:
        return is_equal(final_expression(answer), read_reference(reference))
    except ValueError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--show", action="store_true", help="print the ends of each case that differs")
    options = parser.parse_args()
    found = list(cases(options.checkout))
    differing = [case for case in found if is_paid(case["gold"], case["pred"]) != bool(case["expected"])]
    for case in differing if options.show else ():
        print(f"expected {case['expected']}: {case['gold'][-60:]!r} against {case['pred'][-60:]!r}")
    paid = sum(not case["expected"] for case in differing)
    print(f"{len(found) - len(differing)} of {len(found)} agree. Of the others, pawl pays {paid}.")


if __name__ == "__main__":
    main()
