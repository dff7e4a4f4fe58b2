"""Whether an agent is at work, told by a file that it keeps touching, so that no port is opened."""

import os
import time
from pathlib import Path
from tempfile import TemporaryFile

CONTACT = "last-contact"
SERVING = "The agent is serving."
# Four missed heartbeats, after which the link too counts the site as gone.
STALE_SECONDS = 60.0
_ROOM = 256 * 1024  # bytes, for an ordinary round's answers and SQLite's journal


def trouble(state: Path) -> str | None:
    """Why no request would be answered now, if none would."""
    contact = state / CONTACT
    if not contact.exists() or time.time() - contact.stat().st_mtime >= STALE_SECONDS:
        return f"No agent in {state.resolve()} is in touch with a link."
    try:
        # Touching a file takes no room, so that goes on when the disk is full.
        with TemporaryFile(dir=state) as probe:
            probe.write(os.urandom(_ROOM))
            probe.flush()
            os.fsync(probe.fileno())
    except OSError as error:
        return (
            f"The agent is running, but sends nothing, because {state.resolve()} cannot be "
            f"written: {error.strerror}. Check the folder and the free space."
        )
    return None
