"""The thread that holds a client's connection."""

import asyncio
import threading
from contextlib import closing, nullcontext

import pytest

from logprobe.transport.background import Background


def test_ctrl_c_while_work_is_handed_over_ends_the_work(monkeypatch):
    began, ended = threading.Event(), threading.Event()
    hand_over = asyncio.run_coroutine_threadsafe

    async def endless():
        began.set()
        try:
            await asyncio.Event().wait()
        finally:
            ended.set()

    def interrupted(*arguments):
        hand_over(*arguments)
        assert began.wait(120)
        raise KeyboardInterrupt

    monkeypatch.setattr(asyncio, "run_coroutine_threadsafe", interrupted)
    with closing(Background(nullcontext())) as background:
        with pytest.raises(KeyboardInterrupt):
            background.run(endless, lambda: None)
        assert ended.wait(120)
