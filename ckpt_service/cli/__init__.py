"""The `ckpt-service` command, one module a subcommand."""
