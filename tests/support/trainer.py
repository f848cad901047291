"""Rank 0 of a process group, made with torch's own helper as the trainers of SGLang's users make it."""

import socket
from datetime import timedelta

from torch import distributed
from torch.distributed import distributed_c10d

from servers import PATIENCE_S

PATIENCE = timedelta(seconds=PATIENCE_S)


class Trainer:
    def __init__(self, group_name, num_engines, backend="gloo"):
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        self._name, self._size, self._backend = group_name, num_engines + 1, backend
        self._store = distributed.TCPStore(
            host, port, self._size, True, PATIENCE, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        self.invitation = {
            "master_address": host,
            "master_port": port,
            "rank_offset": 1,
            "world_size": self._size,
            "group_name": group_name,
            "backend": backend,
        }

    def make_group(self):
        store = distributed.PrefixStore(self._name, self._store)
        self._group, _ = distributed_c10d._new_process_group_helper(
            self._size, 0, [], distributed.Backend(self._backend), store, self._name, timeout=PATIENCE
        )
        distributed_c10d._world.pg_group_ranks[self._group] = {rank: rank for rank in range(self._size)}

    def announcement(self, tensors):
        return {
            "names": list(tensors),
            "dtypes": [str(each.dtype) for each in tensors.values()],
            "shapes": [list(each.shape) for each in tensors.values()],
            "group_name": self._name,
        }

    def broadcast(self, tensors):
        for tensor in tensors.values():
            distributed.broadcast(tensor, 0, self._group)

    def close(self):
        if hasattr(self, "_group"):
            distributed.destroy_process_group(self._group)
