"""Restores and commands in the test's own process, with no Ray."""

import json
import logging

from click.testing import CliRunner

from ckpt_service import Source
from ckpt_service.cli.main import main
from ckpt_service.interop.opening import open_saved
from ckpt_service.storage.run.choice import Candidate
from ckpt_service.storage.stores.location import Location
from ckpt_service.transfer.restore.in_place import InPlaceRestore


def restore(state, path, **options):
    """One rank's restore, without the coordinator. Returns the notes."""
    source = Source(path, **options)
    saved = open_saved(Candidate(Location.of(path), source, is_ours=False), state, 0, 1)
    restoration = InPlaceRestore(saved, state, source, 0, 1)
    restoration.check({})
    restoration.write({})
    return "\n".join(restoration.notes)


def command(*arguments, status=0, with_stderr=False):
    logger = logging.getLogger("ckpt_service")
    before = logger.handlers, logger.propagate
    try:
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    finally:
        logger.handlers, logger.propagate = before
    assert result.exit_code == status, result.output
    return result.output if status or with_stderr else result.stdout


def report_of(url):
    return json.loads(command("report", url, "--json"))
