"""Makes a LeaderWorkerSet's pods and Service, with its controller's names, labels and ownership.

It does no rollouts, and makes pods itself where the real controller makes StatefulSets.
"""

import contextlib
import copy
import threading

from tests.cluster.control_plane import Refused

PREFIX = "leaderworkerset.sigs.k8s.io/"
_POLL_SECONDS = 0.1


class LeaderWorkerSets(threading.Thread):
    def __init__(self, kubernetes, pods):
        super().__init__(daemon=True)
        self.stopping, self.refusal = threading.Event(), None
        self.paused = threading.Lock()  # while it is held, no pod is replaced
        self._kubernetes, self._pods = kubernetes, pods
        self._sets = kubernetes.follow("leaderworkersets")
        self._served, self._made = set(), set()

    def run(self):
        while not self.stopping.wait(_POLL_SECONDS):
            with self.paused:
                for each in list(self._sets.values()):
                    self._serve(each)
                    for group in range(each["spec"].get("replicas", 1)):
                        self._fill(each, group)

    def _serve(self, each):
        name, uid = each["metadata"]["name"], each["metadata"]["uid"]
        if uid not in self._served:
            self._served.add(uid)
            spec = {"clusterIP": "None", "publishNotReadyAddresses": True}
            service = {
                "metadata": {"name": name},
                "spec": spec | {"selector": {PREFIX + "name": name}},
            }
            self._create("services", service, each)

    def _fill(self, each, group):
        name, templates = each["metadata"]["name"], each["spec"]["leaderWorkerTemplate"]
        present = {
            pod["metadata"]["name"]: pod
            for pod in list(self._pods.values())
            if pod["metadata"]["namespace"] == each["metadata"]["namespace"]
        }
        if not (leader := present.get(f"{name}-{group}")):
            self._create("pods", _pod(templates["leaderTemplate"], name, group, 0), each)
            return
        ready = {"type": "Ready", "status": "True"}.items()
        leader_ready = any(ready <= x.items() for x in leader["status"].get("conditions", []))
        waiting = each["spec"].get("startupPolicy") == "LeaderReady" and not leader_ready
        if waiting or "deletionTimestamp" in leader["metadata"]:
            return
        for index in range(1, templates["size"]):
            seat = (leader["metadata"]["uid"], index)
            if f"{name}-{group}-{index}" in present:
                self._made.add(seat)
            elif seat in self._made and templates.get("restartPolicy") != "None":
                self._kubernetes.delete("pods", each["metadata"]["namespace"], f"{name}-{group}")
                return
            else:
                self._create("pods", _pod(templates["workerTemplate"], name, group, index), leader)

    def _create(self, plural, body, owner):
        reference = {key: owner[key] for key in ("apiVersion", "kind")}
        reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
        body["metadata"]["ownerReferences"] = [reference]
        try:
            with contextlib.suppress(OSError):  # the server has ended
                self._kubernetes.create(plural, owner["metadata"]["namespace"], body)
        except Refused as error:
            if error.status != 409:  # we have not yet heard of the one that we made
                self.refusal = error


def _pod(template, name, group, index):
    pod = copy.deepcopy(template)
    own = f"{name}-{group}-{index}" if index else f"{name}-{group}"
    labels = {
        "name": name,
        "group-index": group,
        "worker-index": index,
        "group-key": f"{name}-{group}",
    }
    pod["metadata"]["labels"] |= {PREFIX + key: str(value) for key, value in labels.items()}
    pod["metadata"]["name"] = own
    pod["spec"] |= {"hostname": own, "subdomain": name}
    return pod
