"""accept or reject, one by one, the changes that failed golden files and inline expectations"""

import argparse
import dataclasses
import json
import sys
from collections import Counter
from pathlib import Path

from ..common.errors import FusecheckError, UsageError
from ..common.settings import refuse_in_ci
from ..common.text import printable
from ..golden.format import torch_of
from ..golden.pending import Pending
from ..golden.verdict import Proposal, tally
from ..plan.change import VERDICTS

_ANSWERS = ("accept", "reject", "skip", "quit")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("words", nargs="*", metavar="TEXT", help="only changes with this in their test id or file")
    add("--label", choices=VERDICTS, action="append", help="only changes with this label")
    add("--release", action="append", help="only changes seen on this torch, such as 2.11")
    add("--write-in-ci", action="store_true", help="accept changes although CI is set")
    one_of = parser.add_mutually_exclusive_group().add_argument
    one_of("--accept", action="store_true", help="accept them without asking")
    one_of("--reject", action="store_true", help="reject them without asking")
    one_of("--list", action="store_true", help="print one line for each, and change nothing")
    one_of("--json", action="store_true", help="print them as one JSON object, and change nothing")


def main(options: argparse.Namespace) -> int:
    pending = Pending.near(Path.cwd())
    chosen = _chosen(pending.read(), options)
    if options.json:
        print(json.dumps({"format": 1, "changes": [*map(_fields, chosen)]}))
    elif not chosen:
        print("nothing to review: changes appear here once pytest has failed on them")
    elif options.list:
        print(*map(_line, chosen), tally(chosen), sep="\n")
    else:
        if not options.reject:
            refuse_in_ci("review", options.write_in_ci)
        given = "accept" if options.accept else "reject" if options.reject else None
        return _review(pending, chosen, given)
    return 0


def _chosen(proposals: list[Proposal], options: argparse.Namespace) -> list[Proposal]:
    named: list[Proposal] = []
    for text in options.words:
        # A whole test id means that test, and not the longer ones that start like it.
        found = [x for x in proposals if text in (x.test, x.file)]
        found = found or [x for x in proposals if text in x.test or text in x.file]
        if not found:
            raise UsageError(f"no pending change has {text!r} in its test id or file")
        named += found
    return [
        proposal
        for proposal in proposals
        if (proposal in named or not options.words)
        and proposal.verdict.label in (options.label or VERDICTS)
        and (not options.release or torch_of(proposal.release) in options.release)
    ]


def _review(pending: Pending, proposals: list[Proposal], given: str | None) -> int:
    done = Counter[str]()
    for number, proposal in enumerate(proposals, 1):
        if given is None:
            print(f"\n[{number}/{len(proposals)}] {_line(proposal)}")
            print(printable(f"{proposal.file}\n{proposal.verdict}"))
        answer = given or _ask()
        if answer == "quit":
            break
        if answer == "skip":
            continue
        try:
            (pending.accept if answer == "accept" else pending.reject)(proposal)
        except FusecheckError as error:
            print(printable(f"fusecheck: {error}"), file=sys.stderr)
            done["failed"] += 1
        else:
            done[answer] += 1
            if given:
                print(f"{answer}ed {_line(proposal)}")
    print(f"{done['accept']} accepted, {done['reject']} rejected, {len(pending.read())} pending")
    return int(done["failed"] > 0)


def _ask() -> str:
    while True:
        try:
            typed = input("[a]ccept, [r]eject, [s]kip, [q]uit? ").strip().lower()
        except EOFError:
            print()
            return "quit"
        for answer in _ANSWERS:
            if typed in (answer, answer[0]):
                return answer


def _line(proposal: Proposal) -> str:
    verdict = proposal.verdict
    return printable(
        f"{verdict.label}: {proposal.title}, torch {proposal.release}: {verdict.summary}"
        + f", at {verdict.source}" * bool(verdict.source)
    )


def _fields(proposal: Proposal) -> dict[str, object]:
    where = {"test": proposal.test, "file": proposal.file, "release": proposal.release}
    return where | dataclasses.asdict(proposal.verdict)
