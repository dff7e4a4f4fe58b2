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
            sites = {
                workers.submit(self.handlers[site], each): site for site, each in messages.items()
            }
            for reply in as_completed(sites):
                yield sites.pop(reply), reply.result()
        finally:
            workers.shutdown(cancel_futures=True)
