"""Derive the tuned limits again, with their misses and false alarms: calibrate.py [AREA...]

Each module of tools/calibration makes the cases for one area, and says what it needs installed.
"""

import argparse
import importlib
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
AREAS = sorted(path.stem for path in (ROOT / "tools" / "calibration").glob("[!_]*.py"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("areas", nargs="*", metavar="AREA", help=f"any of {', '.join(AREAS)}")
    areas = parser.parse_args().areas or AREAS
    if unknown := set(areas) - set(AREAS):
        parser.error(f"no such area: {', '.join(unknown)}")
    sys.path[:0] = [str(ROOT), str(ROOT / "engine")]
    del sys.argv[1:]
    for area in areas:
        print(f"\n== {area}\n", flush=True)
        importlib.import_module(f"tools.calibration.{area}").main()


main()
