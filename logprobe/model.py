"""The Python client."""

import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from functools import partial
from itertools import chain
from numbers import Integral
from typing import Any, Self, TypedDict, Unpack, overload

from tqdm import tqdm

from logprobe.aliases import Json
from logprobe.arguments import as_list, check_counts, read_each, read_text, zip_arguments
from logprobe.errors import InputError, LogprobeError
from logprobe.results.lists import Result, Results, index_of
from logprobe.results.samples import Sample
from logprobe.results.scores import Answer, ChatScore, Score
from logprobe.scoring.batches import Item, Scorer, Value, score_in_batches
from logprobe.scoring.choices import ChoiceScorer, Question, Start
from logprobe.scoring.columns import ColumnReader, Details
from logprobe.scoring.conversations import TOOLS_IGNORED, ChatScorer, Conversation, current_time
from logprobe.scoring.messages import has_padding, read_messages, read_tools, read_variables
from logprobe.scoring.sampling import Prompt, Sampler, are_ids, seed_of
from logprobe.scoring.start_token import StartToken, check_start_token, find_start_token
from logprobe.scoring.texts import Passage, TextScorer
from logprobe.transport.background import Background
from logprobe.transport.connection import Connection, open_connection
from logprobe.transport.local import load_local
from logprobe.updating import config_of, read_weights, send_weights
from logprobe_workers.messages.options import DEFAULT_MODEL

Messages = Sequence[Mapping[str, Any]]

URL = "http://127.0.0.1:8000"
BATCH_SIZE = 32
CONCURRENCY = 4
MAX_TOKENS = 256
PROGRESS_AFTER_SECONDS = 1.0


class _Options(TypedDict, total=False):
    tokens: bool
    top_k: int
    entropy: bool
    progress: bool


class ConversationOptions(_Options, total=False):
    tools: Iterable[Any] | None
    chat_template_kwargs: Iterable[Any] | None


class ScoreOptions(_Options, total=False):
    words: bool
    start_token: str | int
    window: int | None
    stride: int | None


class ChooseOptions(TypedDict, total=False):
    chat: bool
    terminator: str
    require_eos: bool
    start_token: str | int
    tokens: bool
    progress: bool


class GenerateOptions(TypedDict, total=False):
    """The server's fields of these names."""

    top_k: int
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    allowed_token_ids: Sequence[int]
    min_tokens: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    skip_special_tokens: bool


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    batch_size: int = BATCH_SIZE,
    concurrency: int = CONCURRENCY,
    **options: Any,
) -> "Model":
    """Run a Hugging Face model or a folder in this process. `options` are the model's flags of
    `logprobe serve`, such as `dtype`, `device` and `revision`."""
    check_counts(1, batch_size=batch_size or 0, concurrency=concurrency or 0)
    return Model(load_local(os.fspath(model), options, concurrency), batch_size)


def connect(
    url: str = URL,
    *,
    model: str | None = None,
    api_key: str | None = None,
    batch_size: int = BATCH_SIZE,
    concurrency: int = CONCURRENCY,
) -> "Model":
    """Use a running server. `model` is needed if it has several; the key defaults to
    $LOGPROBE_API_KEY."""
    check_counts(1, batch_size=batch_size or 0, concurrency=concurrency or 0)
    return Model(open_connection(url, model, api_key, concurrency), batch_size)


class Model:
    """A model from `load` or `connect`. Each method takes one item and returns its result, or takes
    a list and returns a list."""

    def __init__(self, context: AbstractAsyncContextManager[Connection], batch_size: int) -> None:
        self._background = Background(context)
        self._finalize = weakref.finalize(self, self._background.close)
        self._connection = self._background.connection
        self._reader = ColumnReader(self._connection)
        self._batch_size = batch_size
        self._start_tokens: dict[str | int, StartToken | None] = {}
        self.name = self._connection.model.name
        self.window = self._connection.model.window
        self.in_process = self._connection.update_in_process is not None

    @property
    def fingerprint(self) -> str:
        return self._connection.model.fingerprint

    def close(self) -> None:
        self._finalize()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<logprobe.Model {self.name!r}>"

    @overload
    def score(  # type: ignore[overload-overlap]  # a text is also an iterable of texts
        self, text: str, context: str = "", **options: Unpack[ScoreOptions]
    ) -> Score: ...

    @overload
    def score(
        self, text: Iterable[str], context: Iterable[str] = "", **options: Unpack[ScoreOptions]
    ) -> Results[Score]: ...

    def score(
        self,
        text: Iterable[str],
        context: Iterable[str] = "",
        *,
        tokens: bool = True,
        words: bool = False,
        top_k: int = 0,
        entropy: bool = False,
        start_token: str | int = "auto",
        window: int | None = None,
        stride: int | None = None,
        progress: bool = True,
    ) -> Score | Results[Score]:
        """Returns a text's likelihood after the start token and `context`. Either may be a list;
        two lists are paired."""
        check_counts(1, window=window, stride=stride)
        check_counts(0, top_k=top_k)
        details = Details(tokens, words, top_k, entropy)
        start = self._find_start(start_token)
        scorer = TextScorer(self._reader, details, start, window, stride).score
        if isinstance(text, str) and isinstance(context, str):
            return self._score_one(_passage(text, context), scorer)
        name = "context" if isinstance(text, str) else "text"
        pairs = zip_arguments(text=text, context=context)
        index = index_of(text=text, context=context)
        return self._score_many(pairs, _passage, scorer, name, index, progress)

    @overload
    def score_chat(
        self, messages: Messages, **options: Unpack[ConversationOptions]
    ) -> ChatScore: ...

    @overload
    def score_chat(
        self, messages: Iterable[Messages], **options: Unpack[ConversationOptions]
    ) -> Results[ChatScore]: ...

    def score_chat(
        self,
        messages: Messages | Iterable[Messages],
        *,
        tools: Iterable[Any] | None = None,
        chat_template_kwargs: Iterable[Any] | None = None,
        tokens: bool = True,
        top_k: int = 0,
        entropy: bool = False,
        progress: bool = True,
    ) -> ChatScore | Results[ChatScore]:
        """Returns the likelihood of the assistant's turns, each with its end-of-turn token. A list
        of conversations takes the same `tools` and `chat_template_kwargs` for all, or a list with a
        value for each."""
        check_counts(0, top_k=top_k)
        details = Details(tokens, top_k=top_k, entropy=entropy)
        scorer = ChatScorer(self._reader, details, current_time()).score
        given = as_list(messages, "messages")
        result: ChatScore | Results[ChatScore]
        if _are_messages(given):
            result = self._score_one(Conversation.of(given, tools, chat_template_kwargs), scorer)
        else:
            extras = {"tools": tools, "chat_template_kwargs": chat_template_kwargs}
            columns = {name: _per_chat(value, name, len(given)) for name, value in extras.items()}
            rows = zip_arguments(messages=given, **columns)
            index = index_of(messages=messages, **extras)
            result = self._score_many(rows, Conversation.of, scorer, "messages", index, progress)
        if tools is not None and "tools" in self._connection.ignored:
            warnings.warn(TOOLS_IGNORED, stacklevel=2)
        return result

    @overload
    def choose(  # type: ignore[overload-overlap]
        self, prompt: str | Messages, choices: Iterable[str], **options: Unpack[ChooseOptions]
    ) -> Answer: ...

    @overload
    def choose(
        self,
        prompt: Iterable[str | Messages],
        choices: Iterable[Iterable[str]],
        **options: Unpack[ChooseOptions],
    ) -> Results[Answer]: ...

    def choose(
        self,
        prompt: str | Messages | Iterable[str | Messages],
        choices: Iterable[Iterable[str]],
        *,
        chat: bool = False,
        terminator: str = "",
        require_eos: bool = False,
        start_token: str | int = "auto",
        tokens: bool = False,
        progress: bool = True,
    ) -> Answer | Results[Answer]:
        """Returns how likely each choice is to follow a prompt, which is a text or messages. A list
        of prompts takes the same choices for all, or a list of them for each."""
        start: Start = "auto" if start_token == "auto" else self._find_start(start_token)
        scorer = ChoiceScorer(
            self._connection, chat, terminator, require_eos, start, tokens, current_time()
        ).score
        prompts = prompt if isinstance(prompt, str) else as_list(prompt, "prompt")
        options = as_list(choices, "choices")
        if isinstance(prompts, str) or _are_messages(prompts):
            return self._score_one(_question(prompts, options), scorer)
        are_shared = all(isinstance(option, str) for option in options)
        options = [options] * len(prompts) if are_shared else options
        pairs = zip_arguments(prompt=prompts, choices=options)
        index = index_of(prompt=prompt, choices=None if are_shared else choices)
        return self._score_many(pairs, _question, scorer, "prompt", index, progress)

    def generate(
        self,
        prompts: str | Iterable[Any],
        *,
        n: int = 1,
        max_tokens: int | None = MAX_TOKENS,
        temperature: float = 1.0,
        top_p: float = 1.0,
        seed: int | None = None,
        sampling_mask: bool = False,
        tools: Iterable[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        progress: bool = True,
        **options: Unpack[GenerateOptions],
    ) -> list[Sample]:
        """Returns `n` samples for a text, token ids or messages. A list of these gives one list, in
        which prompt i has the samples from `i * n` on."""
        if unknown := sorted(options.keys() - GenerateOptions.__annotations__.keys()):
            raise TypeError(f"generate() got an unexpected keyword argument {unknown[0]!r}")
        check_counts(1, n=n or 0, max_tokens=max_tokens)
        if not isinstance(seed, Integral | None):
            raise LogprobeError("`seed` must be a whole number.")
        given = [prompts] if isinstance(prompts, str) else _listed(prompts, "prompts")
        given = [given] if _are_messages(given) or (given and are_ids(given)) else given
        rows = [(prompt, seed_of(seed, position)) for position, prompt in enumerate(given)]
        items = read_each(rows, "prompts", _prompt)
        if len({item.messages is None for item in items}) > 1:
            raise InputError("`prompts` mixes conversations with texts or ids.")
        is_padded = any(has_padding(row) for row, x in zip(given, items, strict=True) if x.messages)
        variables = {"template_time": current_time()} | read_variables(chat_template_kwargs)
        fields: Json = {"tools": read_tools(tools, is_padded), "chat_template_kwargs": variables}
        fields |= {"n": n, "max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
        sampler = Sampler(
            self._connection, {**fields, **options, "return_sampling_mask": sampling_mask}
        )
        samples = self._run_batches(items, sampler.sample, "prompts", progress)
        if tools is not None and "tools" in self._connection.ignored:
            warnings.warn(TOOLS_IGNORED, stacklevel=2)
        return list(chain.from_iterable(samples))

    def update_weights(self, weights: Any, version: str | int | None = None) -> str:
        """Replaces some or all weights by those of a module, of a mapping from names to tensors, or
        of a folder. Returns the new version's name, which by default is its number."""
        name, source = None if version is None else str(version), read_weights(weights)
        config = config_of(weights)
        return self._background.run(partial(send_weights, self._connection, source, name, config))

    def _find_start(self, given: str | int) -> StartToken | None:
        check_start_token(given)
        if given not in self._start_tokens:
            lookup = partial(find_start_token, self._connection, given)
            self._start_tokens[given] = self._background.run(lookup)
        return self._start_tokens[given]

    def _score_one(self, item: Item, scorer: Scorer[Item, Result]) -> Result:
        async def score() -> Any:
            await self._connection.begin_run()
            return (await scorer([item]))[0]

        result: Result = self._background.run(score)
        return result

    def _score_many(
        self,
        rows: list[Any],
        read: Callable[..., Item],
        scorer: Scorer[Item, Result],
        name: str,
        index: Any,
        progress: bool,
    ) -> Results[Result]:
        name = name if index is None else f"{name}.iloc"  # errors give a position, not a label
        items = read_each(rows, name, read)
        return Results(self._run_batches(items, scorer, name, progress))._with_index(index)

    def _run_batches(
        self, items: list[Item], scorer: Scorer[Item, Value], name: str, progress: bool
    ) -> list[Value]:
        results: list[Value] = []

        async def collect() -> None:
            await self._connection.begin_run()
            concurrency = self._connection.concurrency
            batches = score_in_batches(items, scorer, self._batch_size, concurrency)
            async with aclosing(batches):
                async for batch in batches:
                    for result in batch:
                        if isinstance(result, InputError):
                            raise InputError(f"`{name}[{len(results)}]`: {result}")
                        results.append(result)

        with tqdm(total=len(items), delay=PROGRESS_AFTER_SECONDS, disable=not progress) as bar:
            self._background.run(collect, lambda: bar.update(len(results) - bar.n))
        return results


def _are_messages(given: list[Any]) -> bool:
    return bool(given) and isinstance(given[0], Mapping)


def _per_chat(given: object, name: str, count: int) -> list[Any]:
    """Returns a value for each conversation. A list of objects as `tools` is shared by all."""
    if isinstance(given, str | Mapping | None):
        return [given] * count
    values = as_list(given, name)
    return [values] * count if name == "tools" and (not values or _are_messages(values)) else values


def _listed(given: Any, name: str) -> list[Any]:
    """Returns a list. Arrays and tensors of ids give Python's numbers."""
    return as_list(given.tolist() if hasattr(given, "tolist") else given, name)


def _prompt(given: object, seed: int | None) -> Prompt:
    if isinstance(given, str) or not isinstance(given, Iterable):
        return Prompt(read_text(given), seed=seed)
    if not (parts := _listed(given, "prompt")):
        raise InputError("It has neither an id nor a message.")
    if are_ids(parts):
        return Prompt(list(map(int, parts)), seed=seed)
    return Prompt(messages=read_messages(parts), seed=seed)


def _passage(text: object, context: object) -> Passage:
    passage = Passage(read_text(text), read_text(context))
    if not passage.text:
        raise InputError("The text is empty.")
    return passage


def _question(prompt: object, choices: object) -> Question:
    texts = read_each(zip(as_list(choices, "choices")), "choices", read_text)
    if not (texts and all(texts)):
        raise InputError("There is no choice, or an empty one.")
    is_text = isinstance(prompt, str) or not isinstance(prompt, Iterable)
    return Question(read_text(prompt) if is_text else read_messages(prompt), texts)
