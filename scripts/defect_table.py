"""Print, from the golden files, which defect each release has under stock and under fixed."""

import argparse
import re
import sys

from fusecheck import FusecheckError
from fusecheck.common.files import write_atomically
from fusecheck.workload.job import SCHEDULERS
from scripts import fixes_page
from scripts.defects import DEFECTS
from scripts.matrix import CHECKOUT, DEFAULT, RELEASES

PAGE = CHECKOUT / "docs" / "releases.md"
_TABLE = re.compile(r"^\| Defect \| Fix \|.*\n(\|.*\n)*", re.MULTILINE)
_WORDS = {True: "**yes**", False: "no", None: "-"}


def table() -> str:
    rows = [["Defect", "Fix", *RELEASES]]
    for defect in DEFECTS:
        cells = (
            " / ".join(_WORDS[defect.is_present(release, scheduler)] for scheduler in SCHEDULERS)
            for release in RELEASES
        )
        rows.append([defect.title, f"`{defect.fix}`", *cells])
    head, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join([head, "|---" * len(rows[0]) + "|\n", *body])


def with_current_table(page: str) -> str:
    text, found = _TABLE.subn(lambda match: table(), page)
    if found != 1:
        raise FusecheckError(f"{PAGE} needs one table that starts with `| Defect | Fix |`")
    return text


def tests_for(release: str) -> list[str]:
    """The whole suite of a defect that the default release lacks, and the witness of any other."""
    present = [defect for defect in DEFECTS if defect.is_present(release, "stock")]
    suites = {
        defect.suite or defect.test.partition("::")[0]
        for defect in present
        if not defect.is_present(DEFAULT, "stock")
    }
    witnesses = (defect.test.format(scheduler) for defect in present for scheduler in SCHEDULERS)
    others = {test for test in witnesses if test.partition("::")[0] not in suites}
    return [f"suites/{test}" for test in sorted(suites | others)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--write", action="store_true", help="update the manual's table and fixes")
    modes.add_argument("--tests", choices=RELEASES, help="list the tests of a release's defects")
    options = parser.parse_args()
    try:
        if options.write:
            write_atomically(PAGE, with_current_table(PAGE.read_text()))
            write_atomically(fixes_page.PAGE, fixes_page.page())
        elif options.tests:
            print(*tests_for(options.tests), sep="\n")
        else:
            print("Each cell is stock / fixed.\n", table(), sep="\n", end="")
    except (FusecheckError, OSError) as error:
        sys.exit(f"cannot make the table of defects: {error}")


if __name__ == "__main__":
    main()
