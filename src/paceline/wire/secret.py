"""The secret that peers prove to each other: `PACELINE_TOKEN`, or else a file of this user's own."""

import contextlib
import logging
import os
import secrets
import tempfile
from pathlib import Path

import platformdirs

from paceline.errors import PacelineError

logger = logging.getLogger(__name__)

TOKEN_VARIABLE = "PACELINE_TOKEN"


def secret() -> bytes:
    """This process's secret. Its file is made on first use.

    Raises:
        PacelineError: The file cannot be made or read, is empty, or is open to other users.
    """
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return os.fsencode(token)
    path = platformdirs.user_config_path("paceline") / "token"
    try:
        if not path.exists():
            _create(path)
        is_exposed = path.stat().st_mode & 0o077
        stored = path.read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise PacelineError(f"The secret cannot be kept in {path} ({error}). Set {TOKEN_VARIABLE}.") from None
    if is_exposed:
        raise PacelineError(f"Other users can open the secret in {path}. Give it mode 600.")
    if not stored:
        raise PacelineError(f"The secret in {path} is empty. Delete the file, and a new one is made.")
    return stored.encode()


def _create(path: Path) -> None:
    """Write a new secret. It is linked and not renamed, so that of racing processes the first one wins."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)
            logger.info("Made a new secret in %s.", path)
