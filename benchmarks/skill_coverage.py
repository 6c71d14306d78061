"""Measure how often the 95% intervals of skill, the families and the index hold the truth.

python benchmarks/skill_coverage.py [--items 48 200] [--samples 3000] [--seed 0]
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "stats"))
from simulated_suite import coverage


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, nargs="+", default=[48, 200], help="per task")
    parser.add_argument("--samples", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    columns = [coverage(size, arguments.samples, arguments.seed) for size in arguments.items]
    print(f"{'items per task':28}" + "".join(f"{size:8}" for size in arguments.items))
    for name in columns[0]:
        print(f"{name:28}" + "".join(f"{rates[name]:8.1%}" for rates in columns))


if __name__ == "__main__":
    main()
