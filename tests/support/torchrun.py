"""torchrun, except that its own store listens on loopback and not on every interface."""

import socket

import torch.distributed as dist
from torch.distributed import run
from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend

_TCPStore = dist.TCPStore


def _loopback_store(host_name, port, is_master=False, **options):
    listener = socket.create_server(("127.0.0.1", port)) if is_master else None
    if listener:
        port = listener.getsockname()[1]
        options["master_listen_fd"] = listener.detach()
    return _TCPStore("127.0.0.1", port, is_master=is_master, **options)


if __name__ == "__main__":
    c10d_rendezvous_backend.TCPStore = _loopback_store
    run.main()
