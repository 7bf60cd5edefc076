"""Strict schemas of the custom resources that the chart makes, with only the fields that it uses.

They follow the projects' API types: LeaderWorkerSet 0.9, KEDA 2 and the Prometheus Operator's v1.
A dictionary is an object, a list an array, a set an enumeration, and `!` marks a required field.
"""

from dataclasses import dataclass

LABELS, COUNT_OR_PERCENT, POD_TEMPLATE = object(), object(), object()
_SCHEMAS = {
    str: {"type": "string"},
    int: {"type": "integer"},
    LABELS: {"type": "object", "additionalProperties": {"type": "string"}},
    COUNT_OR_PERCENT: {"x-kubernetes-int-or-string": True},
    # It is checked, strictly, when pods are made from it.
    POD_TEMPLATE: {"type": "object", "x-kubernetes-preserve-unknown-fields": True},
}


@dataclass
class Kind:
    version: str
    name: str
    spec: dict

    @property
    def plural(self):
        return self.name.lower() + "s"

    def definition(self):
        group, version = self.version.split("/")
        schema = {"openAPIV3Schema": _schema({"spec!": self.spec})}
        return {
            "metadata": {"name": f"{self.plural}.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": self.name, "plural": self.plural},
                "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
            },
        }


def _schema(shape):
    if isinstance(shape, dict):
        return {
            "type": "object",
            "properties": {name.rstrip("!"): _schema(part) for name, part in shape.items()},
            "required": [name[:-1] for name in shape if name.endswith("!")],
        }
    if isinstance(shape, list):
        return {"type": "array", "items": _schema(shape[0])}
    if isinstance(shape, set):
        return {"type": "string", "enum": sorted(shape)}
    return _SCHEMAS[shape]


_GROUPS = {
    "replicas": int,
    "startupPolicy": {"LeaderCreated", "LeaderReady"},
    "networkConfig": {"subdomainPolicy!": {"Shared", "UniquePerReplica"}},
    "rolloutStrategy": {
        "type!": {"RollingUpdate"},
        "rollingUpdateConfiguration": dict.fromkeys(
            ["maxSurge", "maxUnavailable"], COUNT_OR_PERCENT
        ),
    },
    "leaderWorkerTemplate!": {
        "size": int,
        "restartPolicy": {"None", "RecreateGroupOnPodRestart"},
        "leaderTemplate": POD_TEMPLATE,
        "workerTemplate!": POD_TEMPLATE,
    },
}
_PACE = {
    "stabilizationWindowSeconds": int,
    "policies": [{"type!": {"Pods", "Percent"}, "value!": int, "periodSeconds!": int}],
}
_AUTOSCALER = {
    "scaleTargetRef!": {"apiVersion": str, "kind": str, "name!": str},
    "minReplicaCount": int,
    "maxReplicaCount": int,
    "advanced": {"horizontalPodAutoscalerConfig": {"behavior": {"scaleDown": _PACE}}},
    "triggers!": [
        {
            "type!": {"prometheus"},
            "metadata!": {
                "serverAddress!": str,
                "query!": str,
                "threshold!": str,
                "ignoreNullValues": {"true", "false"},
            },
        }
    ],
}
_RELABELING = {"action": {"replace"}, "targetLabel": str, "replacement": str}
_MONITOR = {
    "selector!": {"matchLabels": LABELS},
    "endpoints!": [{"port": str, "interval": str, "relabelings": [_RELABELING]}],
}
_RULE = {
    "alert": str,
    "record": str,
    "expr!": str,
    "for": str,
    "labels": LABELS,
    "annotations": LABELS,
}
KINDS = [
    Kind("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", _GROUPS),
    Kind("keda.sh/v1alpha1", "ScaledObject", _AUTOSCALER),
    Kind("monitoring.coreos.com/v1", "ServiceMonitor", _MONITOR),
    Kind(
        "monitoring.coreos.com/v1", "PrometheusRule", {"groups": [{"name!": str, "rules": [_RULE]}]}
    ),
]
