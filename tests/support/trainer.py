"""What a trainer does to a server: it changes a model's weights, and broadcasts them."""

import copy
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import torch
from torch import distributed
from torch.distributed import distributed_c10d

from tests.support.oracle import assert_close, token_logprobs

PROMPT = list(range(300, 330))
_PATIENCE = timedelta(seconds=120)


def trained(model, seed, only=""):
    """A copy in which each tensor with `only` in its name has changed, in all of float32's bits."""
    changed, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for name, tensor in changed.state_dict().items():
        if only in name and tensor.is_floating_point():
            tensor += 0.05 * torch.randn(tensor.shape, generator=generator)
    return changed


def assert_serves(api, model, prompt=PROMPT):
    """Returns the fingerprint."""
    reply = api.post("/v1/logprobs", sequences=[{"ids": prompt}])
    assert_close(reply["logprobs"], token_logprobs(model, prompt))
    return reply["system_fingerprint"]


class GlooTrainer:
    """Rank 0 of a group on loopback, which it sets up as trainers do for SGLang."""

    def __init__(self, api, name="weight_update_group"):
        self._api, self._name = api, name
        ranks = api.http.get("/get_world_size", params={"model": api.model}).json()["world_size"]
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        fields = {"master_address": host, "master_port": port, "backend": "gloo"}
        fields |= {"rank_offset": 1, "world_size": 1 + ranks, "group_name": name}
        with ThreadPoolExecutor(1) as other, mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            joined = other.submit(api.post, "/init_weights_update_group", **fields)
            self._store = distributed.TCPStore(
                host, port, 1 + ranks, True, _PATIENCE, master_listen_fd=listener.detach()
            )
            store = distributed.PrefixStore(name, self._store)
            self._group, _ = distributed_c10d._new_process_group_helper(
                1 + ranks, 0, [], "gloo", store, group_name=name, timeout=_PATIENCE
            )
            distributed_c10d._world.pg_group_ranks[self._group] = {n: n for n in range(1 + ranks)}
            assert joined.result()["success"]

    def send(self, tensors, hangs_up_after=None, **fields):
        """Returns the server's response."""
        fields |= {"names": list(tensors), "group_name": self._name}
        fields["dtypes"] = [str(tensor.dtype) for tensor in tensors.values()]
        fields["shapes"] = [tensor.shape for tensor in tensors.values()]
        with ThreadPoolExecutor(1) as other:
            response = other.submit(self._api.send, "/update_weights_from_distributed", **fields)
            for tensor in list(tensors.values())[:hangs_up_after]:
                distributed.broadcast(tensor.detach(), 0, self._group)
            if hangs_up_after is not None:
                self.hang_up()
            return response.result()

    def hang_up(self):
        world = distributed_c10d._world
        for table in (world.pg_map, world.pg_names, world.pg_group_ranks, world.pg_backend_config):
            del table[self._group]
        del world.tags_to_pg[world.pg_to_tag.pop(self._group)]
        world.tags_to_pg.pop("", None)
        distributed_c10d._unregister_process_group(self._name)
        self._group = self._store = None

    def close(self):
        assert self._api.post("/destroy_weights_update_group", group_name=self._name)["success"]
        self.hang_up()
