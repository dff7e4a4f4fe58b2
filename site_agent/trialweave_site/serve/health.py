"""Whether an agent is at work, told by a file that it keeps touching, so that no port is opened."""

import time
from pathlib import Path

CONTACT = "last-contact"
# Four missed heartbeats, after which the link too counts the site as gone.
STALE_SECONDS = 60.0


def is_serving(state: Path) -> bool:
    contact = state / CONTACT
    return contact.exists() and time.time() - contact.stat().st_mtime < STALE_SECONDS
