"""The default deployment's memory and one user's speed, on a model that fills the machine."""

import argparse
import time

import psutil

from warmturn.common.checkpoint import Checkpoint
from warmturn.engine.kernels import peak
from warmturn.worker.startup import limits

from .local_server import random_prompts, serve, spread
from .speed.demands import Demands
from .speed.parts import CONTEXT, DECODE_TOKENS
from .speed.streams import complete, steady_rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    demands, tokens = Demands.of(Checkpoint.find(options.model)), DECODE_TOKENS[1]
    needed = demands.decode(1, CONTEXT + tokens / 2).bytes
    prefill, decode, shares, began = [], [], [], time.monotonic()
    with serve(options.model, "--routing=pd", "--num-speculative-tokens=0") as server:
        print(f"Ready in {time.monotonic() - began:.0f} s")
        for prompt in random_prompts(options.rounds, CONTEXT):
            (stream,) = complete(server.url, [prompt], tokens)
            prefill.append(CONTEXT / stream.ttft)
            decode.append(steady_rate([stream]) or 0)
            shares.append(decode[-1] * needed / peak.read_bytes_per_second(limits.usable_cores()))
        supervisor = psutil.Process(server.pid)
        pss = sum(each.memory_full_info().pss for each in (supervisor, *supervisor.children(True)))
    print(f"PSS {pss / 1e9:.1f} GB. Prefill {spread(prefill, 1)} tokens/s.")
    print(f"One stream {spread(decode, 1)} tokens/s, {spread(shares, 2)} of the bandwidth.")


if __name__ == "__main__":
    main()
