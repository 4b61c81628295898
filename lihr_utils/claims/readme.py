"""The README's verdicts, written from the committed records and from nothing else."""

import re

import pandas as pd

from lihr_utils.claims.ledger import Ledger
from lihr_utils.report.leaderboard import Leaderboard
from lihr_utils.report.leaderboard_views import recipe_findings
from lihr_utils.study import markup
from lihr_utils.study.study import Study

_BLOCK = re.compile(
    r"(?<=<!-- verdicts: written by `lihr publish` -->\n).*?(?=<!-- end of verdicts -->)", re.S
)
HEADLINES = ["T1", "T20", "T3", "T4", "T22", "T7", "T8", "T9", "L1", "L10", "C2", "S6", "S7"]


def committed_ledger() -> Ledger:
    # A study of `small` itself would also see runs that are not published.
    return Ledger(Study("smoke", train=False, device="cpu").published("small"))


def verdicts(ledger: Ledger) -> str:
    frame = pd.DataFrame(
        {
            "Claim": row.claim.quantity,
            "The paper says": row.claim.says.removeprefix("Paper: "),
            "Its tables": row.claim.tables,
        }
        | row.ours()
        for row in map(ledger.row, HEADLINES)
    )
    table = markup.to_markdown(frame, f"{ledger.tally()} In brackets: the 95% interval.")
    findings = map(markup.markdown_text, recipe_findings(Leaderboard(ledger.study)))
    recipe = "".join(f"- {finding}\n" for finding in findings)
    return f"\n{table}\n**Beyond the paper**, at `small`:\n\n{recipe}\n"


def with_verdicts(readme: str) -> str:
    return _BLOCK.sub(lambda _: verdicts(committed_ledger()), readme)
