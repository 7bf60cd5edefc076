"""Installs the chart and runs its pods, each with its own address, as processes."""

import json
import random
import shutil
import threading
import urllib.request
from collections import Counter

import pytest

from tests.chaos.load import write_conversations
from tests.cluster.network_policies import admits
from tests.cluster.release import COMPONENT, EXAMPLES
from tests.support.servers import Api

QUICK = {"rollout": {"minReadySeconds": 0}}
SMALL = {
    "model": "/cache/model",
    "config": {"threads": 1, "kv-tokens": 8192, "kv-cache-dtype": "float32", "routing": "pd"},
    "modelCache": {"claim": {"enabled": True}},
    "router": {"preStopSeconds": 1},
    "prefill": QUICK,
    "decode": QUICK | {"replicas": 1},
}
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture(scope="module")
def conversations(tiny_model):
    return write_conversations(tiny_model, 4, random.Random(0))


@pytest.fixture
def running(network, release, tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path / "model")
    release.add_volume(tmp_path, "warmturn-cache")
    release.kubelet.networks[release.namespace] = network
    network.directories[:] = [release.kubelet.addresses]
    return release


class Load:
    """Conversations through the Service, each answer checked against that of a lone engine."""

    def __init__(self, release, conversations):
        self.answers, self.failures = Counter(), []  # by the decode worker that began them
        self._release, self._conversations = release, conversations
        self._headers = {"authorization": f"Bearer {release.secret('api-key')}"}
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._converse, args=[n]) for n in range(4)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *exception):
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        print(f"{self.answers.total()} right answers, and {len(self.failures)} failures")
        assert not self.failures

    def wait_for(self, workers):
        """Until each of these has given some more answers."""
        before = self.answers.copy()
        self._release.wait(
            lambda: self.failures or all(self.answers[x] >= before[x] + 3 for x in workers),
            "answers",
        )
        assert not self.failures

    def _converse(self, seed):
        chance = random.Random(seed)
        while not self._stopping.is_set() and not self.failures:
            salt = str(chance.random())
            for turn in chance.choice(self._conversations):
                try:
                    self.answers[self._ask(turn, salt, chance)] += 1
                except Exception as error:
                    self.failures.append(repr(error))

    def _ask(self, turn, salt, chance):
        body = {"prompt": turn.prompt, "cache_salt": salt, "stream": True, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True} | turn.sampling
        url = f"http://{chance.choice(self._release.addresses())}:8000/v1/completions"
        request = urllib.request.Request(url, json.dumps(body).encode(), self._headers)
        with DIRECT.open(request, timeout=120) as response:
            events = [json.loads(line[5:]) for line in response if line.startswith(b"data: {")]
        assert [x for event in events for x in event["choices"][0]["token_ids"]] == turn.answer
        return response.headers["x-warmturn-decode"]


def connect(release):
    (address,) = release.wait(release.addresses, "a ready router")
    return Api(f"http://{address}:8000", release.secret("api-key"))


def ready(release, api, role, count):
    """The router's entries, once it and Kubernetes both have just that many workers, all ready."""

    def found():
        passing = [
            run for run in release.runs(role) if run.ready and "warmturn-worker" in run.labels
        ]
        if len(passing) == count:
            workers = api.workers(role)
            return [worker["state"] for worker in workers] == ["ready"] * count and workers

    return release.wait(found, f"{count} {role} workers")


def ids(workers):
    return {worker["id"] for worker in workers}


def check_network_policies(release):
    """They admit every connection that the pods have made, and no stranger's to a worker."""
    policies, runs = release.list("networkpolicies"), [x for x in release.runs() if x.ready]
    by_address, seen = {run.host.address: run for run in runs}, set()
    for run in runs:
        for address, port in run.host.callers():
            if caller := by_address.get(address):
                assert admits(policies, run.labels, port, caller.labels)
                assert not admits(policies, run.labels, port, {"app": "stranger"})
                seen.add((caller.labels[COMPONENT], run.labels[COMPONENT], port == 8100))
    return seen


def test_a_release_serves_while_it_scales_and_its_router_is_replaced(running, conversations):
    values = [EXAMPLES["cpu"], SMALL]
    running.install(*values)
    api = connect(running)
    ready(running, api, "prefill", 1)
    first = ids(ready(running, api, "decode", 1))
    assert api.call("/v1/models", authorize=False)[0] == 401

    messages, held = [], 0
    for question in ["Why is the sky blue? " * 4, "And at night?", "Thank you."]:
        messages.append({"role": "user", "content": question})
        reply = api.json("/v1/chat/completions", {"messages": messages, "max_tokens": 8, "seed": 1})
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= held
        messages.append(reply["choices"][0]["message"])
        held = reply["usage"]["prompt_tokens"]
    assert api.total("tokens_pulled", "decode") > 0
    assert api.total("pulls_failed") == 0
    # NIXL's connection is the one that is not to the gRPC port.
    assert {("router", "decode", True), ("decode", "prefill", True)} < check_network_policies(
        running
    )

    running.helm("test", running.name)
    assert f"{min(first)} answered" in running.runs("test")[0].container.log

    with Load(running, conversations) as load:
        running.upgrade(*values, {"decode": {"replicas": 2}})
        load.wait_for(ids(ready(running, api, "decode", 2)))
        running.upgrade(*values)
        load.wait_for(ids(ready(running, api, "decode", 1)))
        (left,) = (run for run in running.runs("decode") if run.deleted.is_set())
        assert (left.container.exit_code, "drained" in left.container.log) == (0, True)
        assert api.json("/status")["resumed_streams"] == 0

        (old,) = running.runs("router")
        running.upgrade(*values, {"router": {"config": {"served-model-name": "renamed"}}})
        running.wait(lambda: not old.is_alive(), "the old router to go")
        assert old.container.exit_code == 0
        api = connect(running)
        assert api.model == "renamed"
        load.wait_for(ids(api.workers("decode")))
    api.wait_idle()
    running.check()


def test_a_group_outlives_the_pod_of_its_first_rank(running, conversations):
    timeouts = {"config": {"ep-timeout": 3, "worker-timeout-seconds": 3}}
    running.install(
        EXAMPLES["cpu"], SMALL, timeouts, {"prefill": {"replicas": 0}, "decode": {"groupSize": 3}}
    )
    api = connect(running)
    ranks = {worker["rank"]: worker for worker in ready(running, api, "decode", 3)}
    assert sorted(ranks) == [0, 1, 2]
    assert ("decode", "decode", False) in check_network_policies(running)  # gloo's
    (victim,) = (x for x in running.runs() if f"{x.host.address}:8100" == ranks[0]["address"])
    others = [run for run in running.runs() if run is not victim]

    with Load(running, conversations) as load:
        load.wait_for(ids(ranks.values()))
        with running.groups.paused:
            victim.lose()
            survivors = ready(running, api, "decode", 2)
            assert ids(survivors) == ids([ranks[1], ranks[2]])
            load.wait_for(ids(survivors))
        whole = ready(running, api, "decode", 3)
        load.wait_for(ids(whole))
    assert {(x["group"], x["rank"]) for x in whole} == {(ranks[0]["group"], n) for n in range(3)}
    assert ids(survivors) < ids(whole)
    assert all(run.ready and not run.deleted.is_set() for run in others)

    running.helm("uninstall", running.name)
    running.wait(lambda: not running.pods(), "the pods to go")
    assert {run.container.exit_code for run in running.runs() if run is not victim} == {0}
