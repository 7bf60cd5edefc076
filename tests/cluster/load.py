import contextlib
import json
import random
import threading
import urllib.request
from collections import Counter

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Load:
    """Conversations through the Service, each answer checked against that of a lone engine."""

    def __init__(self, release, conversations, longest=60):
        self.answers, self.failures = Counter(), []  # by the decode worker that began them
        self._release, self._conversations, self._longest = release, conversations, longest
        self._headers = {"authorization": f"Bearer {release.secret('api-key')}"}
        self._stopping = threading.Event()
        self._pause = 0.2  # between turns, so that starting pods get the cores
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

    @contextlib.contextmanager
    def unbroken(self):
        """Each client has a request under way at all times."""
        pause, self._pause = self._pause, 0
        yield
        self._pause = pause

    def wait_for(self, workers):
        """Until each of these has given some more answers."""
        before = self.answers.copy()
        self._release.wait(
            lambda: self.failures or all(self.answers[x] >= before[x] + 2 for x in workers),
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
                self._stopping.wait(self._pause)

    def _ask(self, turn, salt, chance):
        body = {"prompt": turn.prompt, "cache_salt": salt, "stream": True, "temperature": 0}
        body |= {"ignore_eos": True, "return_token_ids": True} | turn.sampling
        answer = turn.answer[: self._longest]
        body["max_tokens"] = len(answer)
        url = f"http://{chance.choice(self._release.addresses())}:8000/v1/completions"
        request = urllib.request.Request(url, json.dumps(body).encode(), self._headers)
        with _DIRECT.open(request, timeout=120) as response:
            events = [json.loads(line[5:]) for line in response if line.startswith(b"data: {")]
        assert [x for event in events for x in event["choices"][0]["token_ids"]] == answer
        return response.headers["x-warmturn-decode"]
