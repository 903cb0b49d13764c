"""list the fixed scheduler's fixes, and whether each is active on this torch"""

import argparse
import json

from ..scheduler.activation import statuses


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print them as one JSON object")


def main(options: argparse.Namespace) -> int:
    import torch

    fixes = [
        {"name": f.name, "purpose": f.purpose, "status": s, "defect": f.defect}
        for f, s in statuses()
    ]
    if options.json:
        print(json.dumps({"format": 1, "torch": str(torch.__version__), "fixes": fixes}))
        return 0
    width = max(len(fix["name"]) for fix in fixes)
    print(f"torch {torch.__version__}")
    for fix in fixes:
        print(f"{fix['name']:<{width}}  {fix['purpose']:<11}  {fix['status']:<12}  {fix['defect']}")
    return 0
