"""Compiles grammars with llguidance, which releases the GIL while it works."""

import asyncio
import json
import subprocess
import sys
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from workers.engine.grammar import trial as grammar_trial
from workers.engine.grammar.frames import frame_rules
from workers.engine.grammar.schema import check_literals, close_objects, enforceable
from workers.engine.grammar.tokens import grammar_tokenizer
from workers.messages.errors import RequestError
from workers.messages.jobs import Grammar
from workers.text.vocabulary import Vocabulary

# Unbounded whitespace lets a weak model pad its JSON until the window is full.
_JSON_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,16}"
_KEPT_GRAMMARS = 32
_COMPILING_THREADS = 2


class _Compilation:
    """One grammar's compilation, shared by all requests that want it."""

    def __init__(self, future: Future[LLMatcher]) -> None:
        self.future = future
        self._waiters = 0

    @property
    def has_failed(self) -> bool:
        future = self.future
        return future.cancelled() or (future.done() and future.exception() is not None)

    async def result(self) -> LLMatcher:
        if self.future.done():
            return self.future.result()
        waiting = asyncio.wrap_future(self.future)
        # Or asyncio would log the failure of a grammar whose waiter has left.
        waiting.add_done_callback(lambda done: done.cancelled() or done.exception())
        self._waiters += 1
        try:
            return await asyncio.shield(waiting)
        finally:
            self._waiters -= 1
            if not self._waiters:
                self.future.cancel()  # has no effect once it has begun


class GrammarCompiler:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary) -> None:
        self._threads = ThreadPoolExecutor(_COMPILING_THREADS, "grammar")
        self._recent: OrderedDict[Grammar, _Compilation] = OrderedDict()
        self._tokenizer = None
        self._unusable = "it has no end-of-text token"
        if vocabulary.eos_ids:
            try:
                self._tokenizer = grammar_tokenizer(tokenizer, vocabulary)
            except ValueError as error:  # such a model can still serve everything else
                self._unusable = str(error)

    async def matcher(self, grammar: Grammar) -> LLMatcher:
        """A matcher at the grammar's start, for each sequence to copy."""
        compilation = self._recent.get(grammar)
        if compilation is None or compilation.has_failed:
            compilation = _Compilation(self._threads.submit(self.compile, grammar))
            self._recent[grammar] = compilation
        self._recent.move_to_end(grammar)
        try:
            return await compilation.result()
        finally:
            self._forget()

    def _forget(self) -> None:
        """Keeps what is under way, and the most recently wanted of what has compiled."""
        failed = [grammar for grammar, kept in self._recent.items() if kept.has_failed]
        for grammar in failed:
            del self._recent[grammar]
        finished = [grammar for grammar, kept in self._recent.items() if kept.future.done()]
        for grammar in finished[:-_KEPT_GRAMMARS]:
            del self._recent[grammar]

    def compile(self, grammar: Grammar) -> LLMatcher:
        if self._tokenizer is None:
            raise RequestError(
                f"`{grammar.param}` does not work with this tokenizer: {self._unusable}.",
                grammar.param,
            )
        try:
            source = _to_llguidance(grammar, lambda token: f"<[{'*' if token < 0 else token}]>")
            # The trial's vocabulary is the bytes.
            tried = source if grammar.frame is None else _to_llguidance(grammar, lambda _: '"?"')
        except ValueError as error:
            raise _invalid(grammar, str(error)) from error
        trial = subprocess.run([sys.executable, "-P", grammar_trial.__file__], input=tried.encode())
        if trial.returncode < 0:
            limit = grammar_trial.CPU_SECONDS
            raise _invalid(grammar, f"it is nested too deeply, or takes over {limit} s to compile.")
        trial.check_returncode()
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, source, log_level=0, limits=limits)
        if not matcher.is_error():
            matcher.compute_bitmask()  # the first mask is the dearest, and some faults show in it
        if matcher.is_error():
            raise _invalid(grammar, matcher.get_error())
        return matcher


def _from_schema(source: str) -> str:
    check_literals(source)
    return LLMatcher.grammar_from_json_schema(
        close_objects(enforceable(source)), defaults={"whitespace_pattern": _JSON_WHITESPACE}
    )


def _around(rules: str, schemas: dict[str, str]) -> str:
    """Lark rules that refer to schemas by name."""
    named = [
        json.loads(_from_schema(own))["grammars"][0] | {"name": name}
        for name, own in schemas.items()
    ]
    return json.dumps({"grammars": [{"lark_grammar": rules}, *named]})


def _to_llguidance(grammar: Grammar, token: Callable[[int], str]) -> str:
    if (frame := grammar.frame) is not None:
        schemas = {} if frame.content_opening is None else {"content": grammar.source}
        if frame.call_closing:
            schemas |= {f"tool{place}": schema for place, (_, schema) in enumerate(frame.tools)}
        return _around(frame_rules(frame, grammar.after_space, token), schemas)
    if grammar.kind == "json":
        if not grammar.after_space:
            return _from_schema(grammar.source)
        return _around('start: " "? @body', {"body": grammar.source})
    if grammar.kind == "regex":
        if not grammar.after_space:
            return LLMatcher.grammar_from_regex(grammar.source)
        text = f"/{regex_to_lark(grammar.source, '')}/"
    else:
        text = " | ".join(json.dumps(own, ensure_ascii=False) for own in json.loads(grammar.source))
    # The reply loses its first space, so a text that begins with one needs the template's too.
    start = '" " TEXT | (TEXT & ~/ (?s:.*)/)' if grammar.after_space else "TEXT"
    return LLMatcher.grammar_from_lark(f"start: REPLY\nREPLY: {start}\nTEXT: {text}")


def _invalid(grammar: Grammar, reason: str) -> RequestError:
    reason = " ".join(reason.split())[:300]
    return RequestError(f"`{grammar.param}` is not a usable grammar: {reason}", grammar.param)
