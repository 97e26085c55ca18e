"""python -m tests.faults [--schedules 1000] [--inputs 10000] [--first-seed 0] [--processes 2] [--url URL]

It prints the seed and the traceback of whatever goes wrong, and then exits with 1.
"""

import argparse
import collections
import faulthandler
import logging
import multiprocessing
import resource
import sys
import tempfile
import time
import traceback
import uuid
import warnings

from tests.faults.damage import DamagedRun
from tests.faults.hostile import Corpus
from tests.faults.schedules import run_schedule

HANG_S = 120


def series(name, seeds, try_seed):
    outcomes, began, slowest_s = collections.Counter(), time.monotonic(), 0
    for seed in seeds:
        faulthandler.dump_traceback_later(HANG_S, exit=True)
        started = time.monotonic()
        try:
            outcomes[{None: "passed", True: "refused", False: "read"}[try_seed(seed)]] += 1
        except Exception:
            outcomes["FAILED"] += 1
            print(f"{name}, seed {seed}: {traceback.format_exc()}", file=sys.stderr)
        slowest_s = max(slowest_s, time.monotonic() - started)
    faulthandler.cancel_dump_traceback_later()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    took = f"{time.monotonic() - began:.0f} s, the slowest {slowest_s:.1f} s, peak memory {peak:.0f} MiB"
    print(f"{name}: {dict(outcomes)} in {took}", flush=True)
    return outcomes["FAILED"]


def run_share(args, number):
    """Run one process's share of the seeds of each series, and exit with 1 if any has failed."""
    logging.getLogger("ckpt_service").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")

    def seeds(count):
        start = count * number // args.processes
        stop = count * (number + 1) // args.processes
        return range(args.first_seed + start, args.first_seed + stop)

    def schedule(seed):
        with tempfile.TemporaryDirectory() as run:
            run_schedule(seed, f"{args.url}/{uuid.uuid4().hex}" if args.url else run)

    inputs = seeds(args.inputs // 2)
    with tempfile.TemporaryDirectory() as folder:
        failed = series("hostile inputs", inputs, Corpus(f"{folder}/hostile").try_seed)
        runs = DamagedRun(f"{folder}/whole"), DamagedRun(f"{folder}/incremental", incremental=True)
        failed += series("damaged runs", inputs, lambda seed: runs[seed % 2].try_seed(seed))
    failed += series("fault schedules", seeds(args.schedules), schedule)
    sys.exit(bool(failed))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--schedules", type=int, default=1000)
    parser.add_argument("--inputs", type=int, default=10_000, help="half damaged, and half hostile")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--url", help="where the schedules make their runs; by default a temporary folder")
    parser.add_argument("--processes", type=int, default=2, help="they share out the seeds")
    args = parser.parse_args()
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=run_share, args=(args, number)) for number in range(args.processes)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
