"""Everything that imports Ray. Installs as `ckpt_service.actors`."""
