"""The real ranks, coordinator and keepers, mostly within this process."""
