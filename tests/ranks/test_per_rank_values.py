"""Values and data loaders that are each rank's own."""

import pytest

from ckpt_service import CheckpointError, PerRank, load


def test_per_rank_values_need_on_resize_to_change_size(cpu_ranks):
    def restore(rank, path, on_resize):
        marked = PerRank(None, on_resize)
        rank.restore({"seen": marked}, path)
        return marked.value

    def refused(rank, path):
        with pytest.raises(CheckpointError, match=r"no on_resize .*: seen"):
            restore(rank, path, None)

    path = cpu_ranks(2, lambda rank: rank.save({"seen": PerRank([rank.number, 10 + rank.number])}))[0]
    assert cpu_ranks(2, restore, path, None) == load(path)["seen"] == [[0, 10], [1, 11]]
    cpu_ranks(3, refused, path)
    dealt = cpu_ranks(3, restore, path, lambda old, rank, size: [item for items in old for item in items][rank::size])
    assert dealt == [[0, 11], [10], [1]]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_data_loader_goes_on_from_each_ranks_place(cpu_ranks, workers):
    def scenario(rank):
        from torchdata.stateful_dataloader import StatefulDataLoader

        def make():
            return StatefulDataLoader(range(rank.number, 40, 2), batch_size=3, shuffle=True, num_workers=workers)

        saved, restored = make(), make()
        batches = iter(saved)
        next(batches), next(batches)
        rank.restore({"loader": PerRank(restored)}, rank.save({"loader": PerRank(saved)}))
        rest = [batch.tolist() for batch in batches]
        assert len(rest) == 5
        assert [batch.tolist() for batch in restored] == rest

    cpu_ranks(2, scenario)


def test_a_stateful_data_loader_is_refused_on_more_ranks_and_starts_again_if_it_is_left_out(cpu_ranks):
    def state_of(rank, count):
        from torchdata.stateful_dataloader import StatefulDataLoader

        return {"count": count, "loader": PerRank(StatefulDataLoader(range(rank.number, 12, rank.size)))}

    def save(rank):
        next(iter((state := state_of(rank, 1))["loader"].value))
        return rank.save(state, step=5)

    def resume(rank, path):
        with pytest.raises(CheckpointError, match="no on_resize"):
            rank.restore(state_of(rank, 0), path)
        assert (rank.restore(rank.state, path, only=["count"]).step, rank.state["count"]) == (5, 1)
        return [batch.item() for batch in rank.state["loader"].value]

    assert cpu_ranks(3, resume, cpu_ranks(2, save)[0]) == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]
