"""The cluster token and TLS between real processes."""

import pickle
import sys

from tests.support.certificates import write_certificates
from tests.support.engines import random_tokens
from tests.support.forks import Forked
from tests.support.servers import wait_until


def forbid_unpickling():
    def refuse(*arguments, **keywords):
        print("unpickled", file=sys.stderr, flush=True)
        raise pickle.UnpicklingError

    pickle.load = pickle.loads = pickle.Unpickler = refuse


def test_kv_moves_both_ways_under_a_token_and_tls_with_no_pickle(
    worker, router, expected, tiny_model, tmp_path
):
    files = write_certificates(tmp_path)
    flags = [f"--{name.replace('_', '-')}={path}" for name, path in files.items()]
    options = {"env": {"WARMTURN_CLUSTER_TOKEN": "secret"}, "prepare": forbid_unpickling}
    with (
        worker("prefill", *flags, **options) as p,
        worker("decode", *flags, **options) as d,
        router([p], [d], flags[0], "--cluster-token=secret", "--routing=pd") as api,
        Forked("router", tiny_model, "--port=0", f"--decode-at={d.address}", flags[0]) as tokenless,
    ):
        first = random_tokens(100, seed=1)
        second = first + api.complete(first, max_tokens=100)["tokens"] + random_tokens(50, seed=2)
        answer = api.complete(second)
        assert (answer["route"], answer["tokens"]) == ("remote", expected(second))
        assert api.total("pulls_failed") == 0
        assert all(status["tokens_pulled"] for status in api.workers())
        assert not any(word in p.log + d.log for word in ("unpickled", "secret"))

        other = tokenless.api()
        assert "cluster token" in wait_until(lambda: other.workers()[0]["problem"], "the refusal")
        assert other.call("/ready")[0] == 503
