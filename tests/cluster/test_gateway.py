"""What a new ingress learns while an earlier build's replicas still answer. Ray is not started."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

from logprobe_workers.deployments.pinning import COMMIT, ENGINE, TOKENIZER, Pins
from serve_app.cluster.gateway import Gateway
from serve_app.settings import ModelSettings


def handle_to(info):
    async def describe(_):
        return info

    handle = SimpleNamespace(
        describe=SimpleNamespace(remote=describe), encode=None, encode_choices=None
    )
    handle.options = lambda **_: handle
    return handle


def test_a_revision_that_changes_only_weights_is_reported_under_its_own_commit(local):
    earlier, engine = replace(local.workers.text.info, commit="a" * 40), local.workers.engine.info
    pins = Pins()
    pins.hold({COMMIT: "b" * 40, TOKENIZER: earlier.identity, ENGINE: engine.identity})
    gateway = Gateway(ModelSettings(), handle_to(earlier), handle_to(engine), pins, lambda: None)
    tokenizer, _ = asyncio.run(gateway.connect(None))
    assert tokenizer.commit == "b" * 40
