"""Ray Data shards whose place is part of the state.

Each rank records the rows that its loop has been given. A *pass* goes over the rest of an epoch: the ranks bring their
records to the dataset's *dealer*, which executes the dataset and deals out the rows that no record has. A restore only
replaces the records, and the next batch comes from a new pass.
"""
