"""Sites that live in this process."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass


@dataclass(frozen=True)
class InProcessExchange:
    handlers: Mapping[str, Callable[[bytes], bytes]]
    threads: int = 1

    def deliver(self, messages: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
        workers = ThreadPoolExecutor(self.threads)
        try:
            own = (site for site in messages if site in self.handlers)
            sites = {workers.submit(self._ask, site, messages): site for site in own}
            for reply in as_completed(sites):
                yield sites.pop(reply), reply.result()
        finally:
            workers.shutdown(cancel_futures=True)

    def _ask(self, site: str, messages: Mapping[str, bytes]) -> bytes:
        """Its message is looked up only now, since that may be when it is sealed."""
        return self.handlers[site](messages[site])
