"""What a workbook's cell shows, as text. Excel stores 007 as the number 7 and the format `000`."""

import datetime
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import lru_cache

MAX_FORMAT = 255
"""Excel's own limit."""

_PIECE = re.compile(
    r'"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^\]-]*)[^\]]*\]|[_*].|\[[^\]]*\]|(?P<bare>.)'
)
_PLAIN_DIGITS = re.compile(r"(?P<whole>[#?]*0*|[#?0]+(,[#?0]+)+)(\.(?P<places>0*)[#?]*)?")


@dataclass(frozen=True, slots=True)
class _Layout:
    around: tuple[str, ...]
    """The fixed text before, between and after the runs of digits."""
    runs: tuple[str, ...]
    """Such as `#,##0.00`. A code such as `000-0000` has several."""
    is_percentage: bool


def number_text(value: float, number_format: str) -> tuple[str, bool]:
    """The text, and whether the sheet shows the same. It is never rounded, and a negative number has a minus sign."""
    # Excel shows 15 digits, which hides the noise in 0.1 + 0.2.
    number = Decimal(value) if isinstance(value, int) else Decimal(f"{value:.15g}")
    if number_format.lower() in ("general", "@"):
        return f"{number:f}", True
    if (layout := _layout(number_format)) is None:
        return f"{number:f}", False
    sign, size = "-" if number < 0 else "", number.copy_abs()
    whole, _, fraction = f"{size.scaleb(2) if layout.is_percentage else size:f}".partition(".")
    first, *between, last = layout.around

    if len(layout.runs) == 1 and (digits := _PLAIN_DIGITS.fullmatch(run := layout.runs[0])):
        whole = f"{int(whole):,}" if "," in run else whole.zfill(digits["whole"].count("0"))
        fraction = fraction.ljust(len(digits["places"] or ""), "0")
        text = f"{whole}.{fraction}" if fraction else whole
        return f"{sign}{first}{text}{last}".strip(), len(fraction) <= len(run.partition(".")[2])

    code = "".join(layout.runs)
    whole = whole.zfill(len(code.lstrip("#")))
    if fraction or set(code) - set("#0") or len(whole) != len(code):
        return f"{number:f}", False
    left = iter(whole)
    filled = (
        "".join(next(left) for _ in run) + after for run, after in zip(layout.runs, [*between, last], strict=True)
    )
    return f"{sign}{first}{''.join(filled)}".strip(), True


def moment_text(moment: datetime.date | datetime.time | datetime.timedelta) -> str:
    """In ISO 8601, since the order in which a sheet shows day and month depends on the computer that opens it."""
    if isinstance(moment, datetime.timedelta):
        minutes, seconds = divmod(round(abs(moment).total_seconds()), 60)
        return f"{'-' if moment.days < 0 else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(moment).removesuffix(" 00:00:00")


@lru_cache(maxsize=1024)
def _layout(number_format: str) -> _Layout | None:
    """Of the format's first section. None for fractions, exponents and conditions."""
    if len(number_format) > MAX_FORMAT or re.search(r"\[[<>=]", number_format):
        return None
    around, runs, is_percentage = [""], list[str](), False
    for piece in _PIECE.finditer(number_format):
        bare = piece["bare"] or ""
        if bare == ";":
            break
        if bare.isalpha() or bare == "/":
            return None
        if bare and bare in "0#?,.":
            if around[-1] or not runs:
                runs.append("")
                around.append("")
            runs[-1] += bare
        else:
            around[-1] += piece["quoted"] or piece["escaped"] or piece["currency"] or bare
            is_percentage |= bare == "%"
    return _Layout(tuple(around), tuple(runs), is_percentage) if runs else None
