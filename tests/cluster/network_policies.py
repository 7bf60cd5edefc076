"""Reads NetworkPolicies as a network plugin would, for pods of one namespace."""


def admits(policies, target, port, caller):
    """`target` and `caller` are pods' labels."""
    specs = [x["spec"] for x in policies if _selects(x["spec"]["podSelector"], target)]
    return not specs or any(
        (not rule.get("ports") or port in [each["port"] for each in rule["ports"]])
        and (not rule.get("from") or any(_is_peer(peer, caller) for peer in rule["from"]))
        for spec in specs
        for rule in spec["ingress"]
    )


def _is_peer(peer, labels):
    assert peer.keys() <= {"podSelector", "namespaceSelector"}
    assert not peer.get("namespaceSelector")
    return _selects(peer.get("podSelector", {}), labels)


def _selects(selector, labels):
    expressions = selector.get("matchExpressions", [])
    assert all(each["operator"] == "In" for each in expressions)
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in expressions
    )
