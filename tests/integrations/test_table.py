"""A job that is broken anywhere, once or again and again, ends as the stock framework's unbroken run does.

`make test` runs a seeded sample of the table, and `make faults` all of it.
"""

import os
import random

import pytest
import ray

from ckpt_service.integrations import plugin
from tests.support import frameworks, table
from tests.support.cluster.hosted import HostedTransport
from tests.support.table import accelerate, lightning, skipping, trainer

JOBS = {
    f"{module.__name__.rpartition('.')[2]}: {name}": job
    for module in (trainer, accelerate, lightning)
    for name, job in module.JOBS.items()
}
WITH_A_DATA_KEY = [name for name in JOBS if not name.startswith("accelerate")]
ON_TWO_RANKS = [
    *(f"trainer: {name}" for name in ("accumulation", "no seedable sampler", "dispatched batches", "augmentation")),
    *(
        f"trainer: {name}"
        for name in ("persistent workers", "a stream that shuffles with torch", "a stream of datasets")
    ),
    *(f"trainer: {name}" for name in ("the best model by epoch", "early stopping", "a callback that freezes")),
    *(f"trainer: {name}" for name in ("grouped by length", "rebalanced batches", "DPO with a reference that follows")),
    *(f"accelerate: {name}" for name in ("plain", "seedable", "stateful", "stateful with workers", "accumulation")),
    *(f"accelerate: {name}" for name in ("persistent workers", "dispatched batches", "split batches", "a stream")),
    *(f"accelerate: {name}" for name in ("a stateful stream", "a stream that is not dispatched", "skips by itself")),
    "accelerate: a part of an evaluation",
    *(f"lightning: {name}, saved by steps" for name in ("accumulation", "persistent workers", "a stateful loader")),
    *(f"lightning: {name}, saved by steps" for name in ("a stream", "a short loader is cycled", "torchmetrics")),
    *(f"lightning: {name}, saved by steps" for name in ("loaders that are made anew", "hooks for each epoch")),
    *(f"lightning: {name}, saved by steps" for name in ("two optimizers", "EarlyStopping", "WeightAveraging")),
    *(f"lightning: {name}, saved by epochs" for name in ("plain", "a plateau in validation", "max_steps")),
]
ON_A_GPU = [
    "trainer: accumulation",
    "trainer: fp16",
    "trainer: persistent workers",
    "trainer: a stream that shuffles with torch",
    "trainer: the best model",
    "trainer: callbacks for each epoch",
    "accelerate: augmentation",
    "accelerate: fp16",
    "accelerate: stateful and seedable",
    "accelerate: a stream",
    "lightning: fp16, saved by steps",
    "lightning: persistent workers, saved by steps",
    "lightning: torchmetrics, saved by steps",
    "lightning: hooks for each epoch, saved by steps",
    "lightning: BackboneFinetuning, saved by epochs",
    "lightning: StochasticWeightAveraging, saved by steps",
    "lightning: two optimizers, saved by steps",
]


def sampled(names, count):
    """Pick as many from each framework."""
    draw = random.Random(0)
    frameworks = dict.fromkeys(name.partition(":")[0] for name in names)
    return [
        name for first in frameworks for name in draw.sample([one for one in names if one.startswith(first)], count)
    ]


@pytest.mark.sweep(*sampled(JOBS, 7)[::2])
@pytest.mark.parametrize("name", sampled(JOBS, 7))
def test_a_sample(tmp_path, opened, name):
    def twice_in_a_row(patterns):
        (step,) = random.Random(name).choice(patterns[:-3])
        return [(step, step + 1)]

    table.check(JOBS[name], tmp_path, opened, twice_in_a_row)


@pytest.mark.soak
@pytest.mark.parametrize("name", JOBS)
def test_every_break(tmp_path, opened, name):
    table.check(JOBS[name], tmp_path, opened)


@pytest.mark.sweep(
    "trainer: a curriculum",
    "trainer: a stream that counts",
    "lightning: loaders that are made anew, saved by steps",
    "lightning: max_steps, saved by epochs",
)
@pytest.mark.filterwarnings("ignore:ReduceLROnPlateau conditioned on metric")
@pytest.mark.parametrize("name", WITH_A_DATA_KEY)
def test_going_back_without_the_data(tmp_path, opened, name):
    ends_epochs_by_step = name == "trainer: epochs that a callback ends"
    skipping.check(JOBS[name], tmp_path, opened, has_stock_order=not ends_epochs_by_step)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_A_GPU)
def test_on_a_gpu(tmp_path, opened, name):
    table.check(JOBS[name], tmp_path, opened, table.after_every_step, device="cuda")


def _on_a_rank(name, folder, address, namespace):
    ray.init(address, namespace=namespace, log_to_driver=False)
    plugin.default_transport = HostedTransport
    with table.noting_ranks() as opened:
        table.check(JOBS[name], folder, opened, table.after_every_step, ranks=int(os.environ["WORLD_SIZE"]))


@pytest.mark.slow
@pytest.mark.sweep(*sampled(ON_TWO_RANKS, 1))
@pytest.mark.parametrize("name", ON_TWO_RANKS)
def test_on_two_ranks(tmp_path, cluster, name):
    context = ray.get_runtime_context()
    assert frameworks.on_ranks(2, _on_a_rank, name, tmp_path, context.gcs_address, context.namespace) == [0, 0]
