"""Compiles grammars with llguidance, which releases the GIL while it works."""

import asyncio
import json
import subprocess
import sys
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from llguidance import LLMatcher, LLParserLimits, regex_to_lark

from logprobe_workers.engine.grammar import trial as grammar_trial
from logprobe_workers.engine.grammar.lark import Rules, json_grammar, literal
from logprobe_workers.engine.grammar.reply_structure import add_reply_structure
from logprobe_workers.engine.grammar.schema import prepared
from logprobe_workers.engine.grammar.tokens import grammar_tokenizer
from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import Grammar
from logprobe_workers.text.tokens.vocabulary import Vocabulary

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
            self._evict()

    def _evict(self) -> None:
        """Drop the failed compilations, and the least recently used of the finished ones."""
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
            source, tried = _sources(grammar)
        except RecursionError as error:
            raise _invalid(grammar, "it is nested too deeply.") from error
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
            matcher.compute_bitmask()  # the first mask is the slowest, and some faults show in it
        if matcher.is_error():
            raise _invalid(grammar, matcher.get_error())
        return matcher


def _sources(grammar: Grammar) -> tuple[str, str]:
    """The grammar for llguidance, and the same for the trial, whose vocabulary is the bytes."""
    if grammar.kind != "json":
        return (source := _text_grammar(grammar)), source
    strict_param = grammar.param if grammar.is_strict else None
    if grammar.structure is None and not grammar.after_space:
        return (source := json_grammar(prepared(grammar.source, strict_param))), source
    rules = Rules()
    has_content = grammar.structure is None or grammar.source
    content = rules.json(prepared(grammar.source, strict_param)) if has_content else None
    if grammar.structure is None:
        rules.add("start", f'" "? {content}')
    else:
        add_reply_structure(rules, grammar.structure, content, grammar.after_space)
    return rules.grammar(lambda token: f"<[{token}]>"), rules.grammar(lambda _: '"?"')


def _text_grammar(grammar: Grammar) -> str:
    if grammar.kind == "regex":
        if not grammar.after_space:
            return LLMatcher.grammar_from_regex(grammar.source)
        text = f"/{regex_to_lark(grammar.source, '')}/"
    else:
        text = " | ".join(map(literal, json.loads(grammar.source)))
    # The reply loses its first space, so a text that begins with one needs the template's too.
    start = '" " TEXT | (TEXT & ~/ (?s:.*)/)' if grammar.after_space else "TEXT"
    return LLMatcher.grammar_from_lark(f"start: REPLY\nREPLY: {start}\nTEXT: {text}")


def _invalid(grammar: Grammar, reason: str) -> RequestError:
    reason = " ".join(reason.split())[:300]
    return RequestError(f"`{grammar.param}` is not a usable grammar: {reason}", grammar.param)
