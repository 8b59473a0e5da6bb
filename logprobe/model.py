"""The Python client."""

import os
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from itertools import chain
from numbers import Integral
from typing import Any, Self, Unpack, overload

from logprobe import inputs
from logprobe.aliases import Json
from logprobe.arguments import Shared, as_list, check_counts, check_texts, is_shared, read_text
from logprobe.calls import Calls
from logprobe.errors import LogprobeError
from logprobe.options import (
    ChooseOptions,
    ConversationOptions,
    ExtractOptions,
    GenerateOptions,
    ScoreOptions,
)
from logprobe.results.answers import Answer
from logprobe.results.extractions import Extraction
from logprobe.results.lists import Results, index_of
from logprobe.results.relevances import Relevance
from logprobe.results.samples import Sample
from logprobe.results.scores import ChatScore, Score
from logprobe.scoring.choices import ChoiceScorer, Start
from logprobe.scoring.columns import ColumnReader, Details
from logprobe.scoring.conversations import TOOLS_IGNORED, ChatScorer, Conversation, current_time
from logprobe.scoring.extracting import Extractor, read_schema
from logprobe.scoring.messages import read_tools, read_variables
from logprobe.scoring.reranking import Reranker
from logprobe.scoring.sampling import Sampler
from logprobe.scoring.shares import LengthNormalization
from logprobe.scoring.start_token import StartToken, check_start_token, find_start_token
from logprobe.scoring.texts import TextScorer
from logprobe.transport.background import Background
from logprobe.transport.connection import Connection, open_connection
from logprobe.transport.local import load_local
from logprobe.updating import config_of, read_weights, send_weights
from logprobe_workers.messages.options import DEFAULT_MODEL

Messages = Sequence[Mapping[str, Any]]
Image = str | bytes | os.PathLike[str]
Choices = Iterable[str] | Mapping[Any, Iterable[str]]

URL = "http://127.0.0.1:8000"
BATCH_SIZE = 32
CONCURRENCY = 4
MAX_TOKENS = 256
MAX_JSON_TOKENS = 1024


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
        self._calls = Calls(self._background, batch_size)
        self._start_tokens: dict[str | int, StartToken | None] = {}
        self.name = self._connection.model.name
        self.revision = self._connection.model.revision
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
        variance: bool = False,
        rank: bool = False,
        min_k: float | None = None,
        start_token: str | int = "auto",
        window: int | None = None,
        stride: int | None = None,
        progress: bool = True,
    ) -> Score | Results[Score]:
        """Returns a text's likelihood after the start token and `context`. Either may be a list;
        two lists are paired."""
        check_counts(1, window=window, stride=stride)
        check_counts(0, top_k=top_k)
        details = Details(tokens, words, top_k, entropy, variance, rank, min_k)
        start = self._find_start(start_token)
        scorer = TextScorer(self._reader, details, start, window, stride).score
        index = index_of(text=text, context=context)
        return self._calls.score(
            inputs.read_passage, scorer, index, progress, text=text, context=context
        )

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
        variance: bool = False,
        rank: bool = False,
        min_k: float | None = None,
        progress: bool = True,
    ) -> ChatScore | Results[ChatScore]:
        """Returns the likelihood of the assistant's turns, each with its end-of-turn token. A list
        of conversations takes the same `tools` and `chat_template_kwargs` for all, or a list with a
        value for each."""
        check_counts(0, top_k=top_k)
        details = Details(tokens, False, top_k, entropy, variance, rank, min_k)
        scorer = ChatScorer(self._reader, details, current_time()).score
        given, extras = as_list(messages, "messages"), {"tools": tools}
        extras["chat_template_kwargs"] = chat_template_kwargs
        columns: Json = {"messages": given} | extras
        if inputs.are_messages(given):
            columns, index = {name: Shared(value) for name, value in columns.items()}, None
        else:
            columns |= {name: inputs.per_chat(value, name) for name, value in extras.items()}
            index = index_of(messages=messages, **extras)
        result = self._calls.score(Conversation.of, scorer, index, progress, **columns)
        self._warn_if_ignored(tools)
        return result

    @overload
    def choose(
        self,
        prompt: str | Messages = "",
        choices: Choices = (),
        *,
        image: Image | None = None,
        **options: Unpack[ChooseOptions],
    ) -> Answer: ...

    @overload
    def choose(
        self,
        prompt: Iterable[str | Messages] = "",
        choices: Choices | Iterable[Choices] = (),
        *,
        image: Any = None,
        **options: Unpack[ChooseOptions],
    ) -> Results[Answer]: ...

    def choose(
        self,
        prompt: Messages | Iterable[str | Messages] = "",
        choices: Choices | Iterable[Choices] = (),
        *,
        image: Any = None,
        template: str | None = None,
        chat: bool = False,
        system: str | None = None,
        prefill: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        choice_prefix: str | None = None,
        terminator: str = "",
        require_eos: bool = False,
        length_normalization: LengthNormalization = "none",
        calibrate: str | None = None,
        values: Iterable[float] | Mapping[Any, float] | None = None,
        start_token: str | int = "auto",
        tokens: bool = False,
        progress: bool = True,
    ) -> Answer | Results[Answer]:
        """Returns how likely each choice is to follow a prompt, which is a text, messages or
        nothing. `choices` are texts, or map each label to its wordings. `prompt`, `choices` and
        `image` may each be a list with one for each question, and the first two a data frame.
        `choice_prefix` goes before a frame's choices, and is a space where there is no prompt."""
        check_texts(template=template, system=system, prefill=prefill, calibrate=calibrate)
        check_texts(choice_prefix=choice_prefix)
        start: Start = "auto" if start_token == "auto" else self._find_start(start_token)
        scorer = ChoiceScorer(
            self._connection,
            chat,
            terminator,
            require_eos,
            start,
            tokens,
            current_time(),
            system,
            prefill,
            length_normalization,
        )
        variables = read_variables(chat_template_kwargs)
        reader = inputs.QuestionReader(template, calibrate, variables, bool(system or prefill))
        prompts = reader.prompts_in(prompt)
        has_prompt = prompts != Shared("") or image is not None or bool(template or scorer.is_chat)
        columns = {
            "prompt": prompts,
            "choices": prompts and inputs.choices_in(choices, values, choice_prefix, has_prompt),
            "image": inputs.images_for(image),
        }
        index = _index_of_lists(columns, prompt=prompt, choices=choices, image=image)
        return self._calls.score(reader.read, scorer.score, index, progress, **columns)

    @overload
    def extract(
        self,
        messages: str | Messages,
        schema: Any,
        *,
        image: Image | None = None,
        **options: Unpack[ExtractOptions],
    ) -> Extraction: ...

    @overload
    def extract(
        self,
        messages: Iterable[str | Messages],
        schema: Any,
        *,
        image: Any = None,
        **options: Unpack[ExtractOptions],
    ) -> Results[Extraction]: ...

    def extract(
        self,
        messages: Messages | Iterable[str | Messages],
        schema: Any,
        *,
        image: Any = None,
        system: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        max_tokens: int | None = MAX_JSON_TOKENS,
        progress: bool = True,
    ) -> Extraction | Results[Extraction]:
        """Returns the greedy reply that fits a JSON schema or a pydantic class, with the
        probability of each field. A text is the user's message."""
        check_counts(1, max_tokens=max_tokens)
        check_texts(system=system)
        variables = {"template_time": current_time()} | read_variables(chat_template_kwargs)
        scorer = Extractor(self._connection, read_schema(schema), max_tokens, variables).extract
        columns = {
            "messages": inputs.prompts_in(messages, "messages"),
            "image": inputs.images_for(image),
        }
        index = _index_of_lists(columns, messages=messages, image=image)
        return self._calls.score(
            partial(inputs.read_request, system), scorer, index, progress, **columns
        )

    def rerank(
        self,
        query: str,
        documents: Iterable[Any],
        *,
        top_n: int | None = None,
        instruction: str | None = None,
        max_tokens_per_doc: int | None = None,
        truncate_prompt_tokens: int | None = None,
        return_prompts: bool = False,
        progress: bool = True,
    ) -> Results[Relevance]:
        """Returns the documents, which are texts or images, with the most relevant first."""
        check_counts(1, top_n=top_n)
        fields: Json = {"instruction": instruction, "return_prompts": return_prompts}
        fields["max_tokens_per_doc"] = max_tokens_per_doc
        fields["truncate_prompt_tokens"] = truncate_prompt_tokens
        scorer = Reranker(self._connection, read_text(query), fields).score
        rows, index = list(enumerate(as_list(documents, "documents"))), index_of(given=documents)
        results = self._calls.score_many(
            rows, inputs.read_document, scorer, "documents", index, progress
        )
        results.sort(key=lambda result: -result.log_odds)
        return results[:top_n]

    def generate(
        self,
        prompts: str | Iterable[Any],
        *,
        image: Any = None,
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
        which prompt i has the samples from `i * n` on. A text with an `image` is the user's."""
        if unknown := sorted(options.keys() - GenerateOptions.__annotations__.keys()):
            raise TypeError(f"generate() got an unexpected keyword argument {unknown[0]!r}")
        check_counts(1, n=n or 0, max_tokens=max_tokens)
        if not isinstance(seed, Integral | None):
            raise LogprobeError("`seed` must be a whole number.")
        index_of(prompts=prompts, image=image)  # refuses Series in different orders
        items, is_padded = inputs.read_prompts(prompts, image, seed)
        variables = {"template_time": current_time()} | read_variables(chat_template_kwargs)
        fields: Json = {"tools": read_tools(tools, is_padded), "chat_template_kwargs": variables}
        fields |= {"n": n, "max_tokens": max_tokens, "temperature": temperature, "top_p": top_p}
        sampler = Sampler(
            self._connection, {**fields, **options, "return_sampling_mask": sampling_mask}
        )
        samples = self._calls.run_batches(items, sampler.sample, "prompts", progress)
        self._warn_if_ignored(tools)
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

    def _warn_if_ignored(self, tools: object) -> None:
        if tools is not None and "tools" in self._connection.ignored:
            warnings.warn(TOOLS_IGNORED, stacklevel=3)


def _index_of_lists(columns: Mapping[str, object], **given: object) -> Any:
    """Returns the index of the arguments that have a value for each item."""
    return index_of(**{name: own for name, own in given.items() if not is_shared(columns[name])})
