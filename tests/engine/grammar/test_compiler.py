import asyncio
import threading

import pytest

from logprobe_workers.engine.grammar.compiler import GrammarCompiler
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import Grammar
from logprobe_workers.text.tokens.loading import read_vocabulary
from tests.support.models import sentencepiece_tokenizer


class HeldCompiler(GrammarCompiler):
    """Notes what it compiles, and finishes only once it is released."""

    def __init__(self):
        tokenizer = sentencepiece_tokenizer()
        super().__init__(tokenizer, read_vocabulary(tokenizer.backend_tokenizer, 512, [2]))
        self.compiled, self.failure = [], None
        self.begun, self.released = threading.Semaphore(0), threading.Event()

    def compile(self, grammar):
        self.compiled.append(grammar.source)
        self.begun.release()
        assert self.released.wait(120)
        if self.failure:
            raise self.failure
        return [grammar.source]

    async def waiters(self, *sources):
        tasks = [asyncio.create_task(self.matcher(Grammar("regex", s, "field"))) for s in sources]
        await asyncio.sleep(0)
        return tasks

    async def outcomes(self, tasks):
        self.released.set()
        return await asyncio.gather(*tasks, return_exceptions=True)


async def cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


@pytest.fixture
def compiler():
    compiler = HeldCompiler()
    yield compiler
    compiler.released.set()


@pytest.mark.parametrize("cancelled", [0, 1, 16])
def test_waiters_share_one_compilation_whoever_leaves(compiler, cancelled):
    async def scenario():
        tasks = await compiler.waiters(*"a" * 16)
        assert compiler.begun.acquire(timeout=120)
        if cancelled:
            await cancel(tasks[:cancelled])
        return await compiler.outcomes(tasks[cancelled:] + await compiler.waiters("a"))

    assert asyncio.run(scenario()) == [["a"]] * (17 - cancelled)
    assert compiler.compiled == ["a"]


def test_a_failure_reaches_every_waiter_and_is_not_kept(compiler):
    async def scenario():
        return await compiler.outcomes(await compiler.waiters(*"a" * 16))

    compiler.failure = failure = RequestError("No.")
    assert asyncio.run(scenario()) == [failure] * 16
    compiler.failure = None
    assert asyncio.run(scenario()) == [["a"]] * 16


def test_a_queued_grammar_is_dropped_with_its_last_waiter(compiler):
    async def scenario():
        running = await compiler.waiters("a", "b")  # these take all threads
        *leaving, staying = await compiler.waiters("c", "d", "d")
        await cancel(leaving)
        return await compiler.outcomes([*running, staying])

    assert asyncio.run(scenario()) == [["a"], ["b"], ["d"]]
    assert sorted(compiler.compiled) == ["a", "b", "d"]


def test_only_finished_grammars_are_forgotten_and_the_least_recent_first(compiler):
    sources = [str(number) for number in range(40)]

    async def ask(*sources):
        return await compiler.outcomes(await compiler.waiters(*sources))

    asyncio.run(ask(*sources, *sources))
    assert sorted(compiler.compiled) == sorted(sources)
    compiler.compiled.clear()
    for source in ["new", "39", "0", "new"]:
        asyncio.run(ask(source))
    assert compiler.compiled == ["new", "0"]
