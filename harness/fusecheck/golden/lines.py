"""What the readers of a golden file's parts share."""

Numbered = tuple[int, str]
"""A line, after its number in the file."""
LONGEST = 1_000_000


class Unreadable(Exception):
    def __init__(self, number: int, problem: str) -> None:
        self.number, self.problem = number, problem
