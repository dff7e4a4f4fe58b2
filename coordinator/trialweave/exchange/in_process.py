"""Sites that live in this process."""

import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass


@dataclass(frozen=True)
class InProcessExchange:
    handlers: Mapping[str, Callable[[bytes], bytes]]

    def deliver(self, messages: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
        # Threads are enough, since the learners' kernels release the interpreter's lock.
        workers = ThreadPoolExecutor(os.cpu_count())
        try:
            sites = {
                workers.submit(self.handlers[site], each): site for site, each in messages.items()
            }
            for reply in as_completed(sites):
                yield sites[reply], reply.result()
        finally:
            workers.shutdown(cancel_futures=True)
