"""The cases of the recovery benchmark under `torchrun --max-restarts`. It runs this file on the test hosts' network."""

import json
import statistics
import sys
import time
from pathlib import Path

import recovery_with_dcp

from tests.support.cluster import restarting
from tests.support.cluster.elastic_torchrun import ElasticJob, unbroken_losses
from tests.support.cluster.hosts import NAMES, making_hosts

CONTENDERS = {"ours": restarting.__file__, "dcp": recovery_with_dcp.__file__}


def kill_a_rank(hosts, job):
    job.rank_on("b").kill()


def lose_the_first_host(hosts, job):
    hosts.cut("a")
    hosts.kill("a")
    job.add("c")


def trial(hosts, script, fault, steps):
    job = ElasticJob(hosts, 2, script=script)
    job.add("a")
    job.add("b")
    before = job.train(steps)
    failed_at = time.time()
    fault(hosts, job)
    last, first = job.resumed(before)
    job.train(5)
    for host in NAMES:
        hosts.kill(host)
    hosts.heal()
    return job.steps(), {"seconds": round(first.at - failed_at, 1), "steps_lost": last.step + 1 - first.step}


def main(folder, trials):
    with making_hosts(folder) as hosts:
        losses = unbroken_losses(folder, 200, ranks=2)
        for fault in (kill_a_rank, lose_the_first_host):
            for name, script in CONTENDERS.items():
                results = []
                for number in range(trials):
                    steps, result = trial(hosts, script, fault, steps=22 + number)  # between DCP's saves
                    results.append(result | {"is_exact": all(step.loss == losses[step.step] for step in steps)})
                median_s = statistics.median(result["seconds"] for result in results)
                print(json.dumps({"case": fault.__name__, "name": name, "median_s": median_s, "trials": results}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
