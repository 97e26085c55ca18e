"""A dataset with its settings, and the set-ups that are refused because they could not resume exactly."""

from dataclasses import dataclass

from ray.data import Dataset, ExecutionOptions
from ray.train import DataConfig

from ckpt_service.actors.data import internals
from ckpt_service.errors import CheckpointError


@dataclass(frozen=True)
class Feed:
    name: str
    dataset: Dataset
    id_column: str
    generates_ids: bool
    options: ExecutionOptions

    @classmethod
    def of(cls, name: str, dataset: Dataset, config: DataConfig) -> "Feed":
        """Raise unless the rows of the dataset can be told by their ids. It executes nothing."""
        if not isinstance(dataset, Dataset):
            raise CheckpointError(f"datasets[{name!r}] must be a Ray Dataset, not a {type(dataset).__name__}")
        if type(config).configure is not DataConfig.configure:
            raise CheckpointError(
                f"{type(config).__name__}.configure would not be used, since dataset_shard splits {name!r} by itself. "
                "Pass a plain DataConfig as dataset_config"
            )
        if not internals.is_split(config, name):
            raise CheckpointError(
                f"the dataset {name!r} is not split among the workers, so it has no place to save. To train on it, "
                f"add {name!r} to DataConfig(datasets_to_split=...). To validate on it, leave it out of the state, "
                f"and use ray.train.get_dataset_shard({name!r}), or give it to the task of a TrainerGroup"
            )
        ids = config.dataset_checkpoint_configs.get(name)
        if ids is None:
            raise CheckpointError(
                f"the dataset {name!r} needs a column that tells its rows apart. Give the trainer\n"
                f"    dataset_config=ray.train.DataConfig(dataset_checkpoint_configs={{{name!r}: "
                'ray.train.DatasetCheckpointConfig(id_column="id")})\n'
                "For Parquet files without such a column, add generate_id_column=True"
            )
        if ids.generate_id_column:
            dataset = internals.with_generated_ids(dataset, name, ids.id_column)
        elif internals.is_drawn_afresh(dataset, ids.id_column):
            raise CheckpointError(
                f"the id column {ids.id_column!r} of the dataset {name!r} gives a row another id at each execution. "
                "Store the ids with the data, or for Parquet files use generate_id_column=True"
            )
        if choice := internals.unseeded_choice(dataset):
            raise CheckpointError(
                f"the dataset {name!r} has other rows at each execution, since {choice} chooses them with no seed. "
                "Pass seed=0, or for a read shuffle=ray.data.FileShuffleConfig(seed=0)"
            )
        options = internals.execution_options(config, name)
        if internals.has_limit(dataset):
            options.preserve_order = True  # or it would keep whichever blocks come first
        return cls(name, dataset, ids.id_column, ids.generate_id_column, options)
