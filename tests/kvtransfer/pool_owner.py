"""A process that owns a pool whose page n is filled with n, until its input closes."""

import sys
from select import select

import numpy as np

from warmturn.kvtransfer.agent import Agent
from warmturn.kvtransfer.pages import HostPages

PAGES, PAGE_BYTES = 40, 1 << 20

if __name__ == "__main__":
    pool = np.repeat(np.arange(PAGES, dtype=np.uint8)[:, None], PAGE_BYTES, axis=1)
    agent = Agent(sys.argv[1], HostPages(pool), loopback=True)
    print(agent.source.SerializeToString().hex(), flush=True)
    while not select([sys.stdin], [], [], 0.0002)[0]:
        agent.progress()
