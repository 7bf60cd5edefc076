"""A bridge, a name server, and a network namespace for each pod.

All of it lies inside the namespace that `make cluster` runs in, which has no link to anything else.
"""

import itertools
import os
import shutil
import subprocess
from pathlib import Path

from dnslib import QTYPE, RCODE, RR, A
from dnslib.server import DNSLogger, DNSServer

GATEWAY = "192.0.2.1"


def ip(*commands, inside=()):
    program = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    assert program, "these tests need iproute2"
    subprocess.run(
        [*inside, program, "-batch", "-"], input="\n".join(commands).encode(), check=True
    )


class Network:
    def __init__(self):
        """Each of `directories` gives a name's addresses, if it knows any."""
        self.directories = []
        self._numbers = itertools.count(2)
        ip(
            # Left to itself, a bridge changes its hardware address as pods come and go.
            "link add pods address 02:00:00:00:00:01 type bridge",
            f"address add {GATEWAY}/24 dev pods",
            "link set pods up",
        )
        silent = DNSLogger(logf=lambda line: None)
        DNSServer(self, address=GATEWAY, port=53, logger=silent).start_thread()

    def new_host(self):
        return Host(next(self._numbers))

    def resolve(self, request, handler):
        reply, name = request.reply(), str(request.q.qname).rstrip(".")
        addresses = [address for directory in self.directories for address in directory(name)]
        if not addresses:
            reply.header.rcode = RCODE.NXDOMAIN
        elif request.q.qtype == QTYPE.A:
            reply.add_answer(*(RR(request.q.qname, rdata=A(each)) for each in addresses))
        return reply


class Host:
    def __init__(self, number):
        self.address, self._link = f"192.0.2.{number}", f"pod{number}"
        # UCX finds its interfaces in /sys, which shows those of whoever mounted it.
        script = "mount -t sysfs sysfs /sys && echo && exec cat"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline(), "a pod's namespaces could not be made"
        self.enter = ["nsenter", f"--target={self._holder.pid}", "--net", "--mount"]
        ip(
            f"link add {self._link} type veth peer name eth0 netns {self._holder.pid}",
            f"link set {self._link} master pods up",
        )
        own = ["link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up"]
        ip(*own, inside=self.enter)

    def callers(self):
        """The address and the port of each open TCP connection that another host made to this."""
        listening, connected = set(), set()
        for table in ("tcp", "tcp6"):
            path = Path(f"/proc/{self._holder.pid}/net/{table}")
            for line in path.read_text().splitlines()[1:] if path.exists() else []:
                _, local, remote, state, *_ = line.split()
                port = int(local[-4:], 16)
                if state == "0A":
                    listening.add(port)
                elif state == "01":
                    connected.add((".".join(map(str, bytes.fromhex(remote[-13:-5])[::-1])), port))
        own = (self.address, "127.0.0.1")
        return {(who, port) for who, port in connected if port in listening and who not in own}

    def close(self):
        ip(f"link delete {self._link}")
        self._holder.communicate()
