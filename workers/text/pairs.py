"""The prompt with which a causal reranker is asked about a query and a document."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, cached_property, partial

import numpy as np

from logprobe_workers.messages.errors import RequestError, StartupError
from logprobe_workers.messages.jobs import Ids, Question
from logprobe_workers.text.chat.conversation import Conversation, without_thinking, words_alone
from logprobe_workers.text.chat.probes import Probes, PromptAdjustment
from logprobe_workers.text.chat.template import ChatTemplate
from logprobe_workers.text.preprocessor import Preprocessor
from logprobe_workers.text.requests import Pair
from logprobe_workers.text.tokens.decoding import Prompt
from logprobe_workers.text.tokens.prefix_reuse import PrefixReusingEncoder
from logprobe_workers.text.tokens.truncating import MARGIN_TOKENS, first_part
from logprobe_workers.text.tokens.vocabulary import Vocabulary

# What Qwen3-Reranker was trained on, for a chat template that knows nothing of queries.
_SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".'
)
_USER = "<Instruct>: {}\n<Query>: {}\n<Document>: {}"
_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_MARKED = Pair("7301948265", "5928471036", "4086215937")
_MAY_CUT = "Set `truncate_prompt_tokens` to cut the document"
_ALL_IS_CUT = "`truncate_prompt_tokens` cuts only the document, of which nothing is left"


class Reranker:
    def __init__(
        self,
        chat: ChatTemplate,
        dedicated: ChatTemplate | None,
        answers: list[str] | None,
        vocabulary: Vocabulary,
    ) -> None:
        """Checks what the operator has set now, and the defaults when they are first used."""
        self._template, self._is_dedicated = dedicated or chat, dedicated is not None
        self._probes = Probes(self._template)
        self._answers, self._vocabulary = answers or ["no", "yes"], vocabulary
        self._has_own_answers, self._answers_after = answers is not None, cache(self._answer_ids)
        try:
            if answers is not None:
                self._answer_ids()
            if dedicated is not None:
                self._check_shown(with_instruction=False)
        except RequestError as error:
            raise StartupError(error.message) from error

    def pair_encoder(self, processor: Preprocessor) -> Callable[[Pair, str], Question]:
        """Returns what makes a question of a pair and its document's path, with the choices no and
        yes. It serves one request, whose pairs may share a long query."""
        encoder = PrefixReusingEncoder(processor.encoder)

        def ids(pair: Pair, param: str) -> Ids:
            return encoder.encode(self._text(pair, param, processor), special_tokens=False).ids

        beginning, length = (
            cache(partial(_beginning, processor)),
            cache(lambda pair: len(ids(pair, pair.query_param))),
        )
        return partial(self._question, processor, beginning, ids, length)

    def _question(
        self,
        processor: Preprocessor,
        beginning: Callable[[str, int | None], str],
        encode: Callable[[Pair, str], Ids],
        length: Callable[[Pair], int],
        pair: Pair,
        param: str,
    ) -> Question:
        if self._template.source is None:
            raise RequestError("This model has no chat template; set --rerank-template.")
        if self._takes_roles:
            self._check_shown(pair.instruction is not None)
        texts = {
            pair.query_param: pair.query,
            param: pair.document,
            "instruction": pair.instruction,
        }
        for path, text in texts.items():
            processor.check_size(text or "", path, must_fit=False)
        answers = self._answers_after(None if self._takes_roles else processor.renderer.probes)
        limit, most = processor.window, pair.document_tokens
        if pair.prompt_tokens and pair.prompt_tokens > 0:
            limit = min(limit, pair.prompt_tokens)
        cut = replace(pair, query=beginning(pair.query, pair.query_tokens), document="", images=())
        if pair.images:
            ids = encode(replace(pair, query=cut.query), param)
            limit = limit if most is None else min(limit, length(cut) + most)
            if len(ids) > limit:
                raise _too_long(len(ids), limit, param, "A document with an image is never cut")
            processor.check_known(ids, param)
            images = processor.place(ids, pair.images, param)
            return Question(ids, answers, images=images)
        if pair.prompt_tokens:
            # Where it meets the template, a document may have a few tokens fewer than alone.
            room = max(0, limit - length(cut)) + MARGIN_TOKENS
            most = min(most or room, room)
        cut = replace(cut, document=beginning(pair.document, most))
        while len(ids := encode(cut, param)) > limit:
            if not (pair.prompt_tokens and cut.document):
                advice = _ALL_IS_CUT if pair.prompt_tokens else _MAY_CUT
                raise _too_long(len(ids), limit, param, advice)
            starts = _encoded(processor, cut.document).text_offsets
            assert starts is not None
            end = starts[len(starts) - (len(ids) - limit)] if len(ids) - limit < len(starts) else 0
            cut = replace(cut, document=cut.document[: min(end, len(cut.document) - 1)])
        processor.check_known(ids, param)
        return Question(ids, answers)

    @cached_property
    def _takes_roles(self) -> bool:
        return self._is_dedicated or self._probes.knows("query")

    @cached_property
    def _marked_renderings(self) -> list[str]:
        pairs = replace(_MARKED, instruction=None), _MARKED
        return [self._with_roles(pair, str) for pair in pairs[: 1 + self._takes_system]]

    @cached_property
    def _takes_system(self) -> bool:
        try:
            return bool(self._with_roles(_MARKED, str))
        except RequestError:
            return False

    def _check_shown(self, with_instruction: bool) -> None:
        text = self._marked_renderings[-1 if with_instruction else 0]
        for name in ("query", "document", "instruction")[: 2 + with_instruction]:
            if getattr(_MARKED, name) not in text:
                raise RequestError(f"The rerank template would drop the {name}.")

    def _text(self, pair: Pair, param: str, processor: Preprocessor) -> str:
        if self._takes_roles:
            text = self._with_roles(pair, processor.text)
            if not pair.images:
                return text
            words = replace(pair, document=words_alone(pair.document))
            alone = self._with_roles(words, processor.text)
            return processor.expand(text, alone, pair.images, param)
        asked = _USER.format(pair.instruction or _INSTRUCTION, pair.query, pair.document)
        turns = {"role": "system", "content": _SYSTEM}, {"role": "user", "content": asked}
        param, variables = param if pair.images else pair.query_param, without_thinking({})
        return processor.text(
            Conversation(turns, True, False, variables, param=param, images=pair.images)
        )

    def _with_roles(self, pair: Pair, escaped: Callable[[str], str]) -> str:
        texts = {"system": pair.instruction, "query": pair.query, "document": pair.document}
        given = {role: escaped(text) for role, text in texts.items() if text is not None}
        turns = [self._probes.form(role).turn(text) for role, text in given.items()]
        variables = {"instruction": given["system"]} if "system" in given else {}
        return self._template.apply(
            turns, True, without_thinking(variables), param=pair.query_param
        )

    def _answer_ids(self, chat: Probes | None = None) -> tuple[Ids, ...]:
        """The ids of no and yes. Where a `chat` template writes a space between its generation
        prompt and a reply, as in "Assistant: yes", the usual answers begin with that."""
        pieces = self._vocabulary.ids_by_piece
        found = [pieces.get(text.encode()) for text in self._answers]
        if chat is not None and not self._has_own_answers:
            spaced = [pieces.get(f" {text}".encode()) for text in self._answers]
            adjustment = chat.prompt_adjustment(without_thinking({}))
            found = spaced if all(spaced) and adjustment == PromptAdjustment(added=" ") else found
        ids = [same[-1] for same in found if same]  # a byte-fallback id comes first
        if len(set(ids)) < 2:
            no, yes = self._answers
            raise RequestError(
                f"{no!r} and {yes!r} are not two tokens of this model; set --rerank-tokens."
            )
        return tuple(np.array([token]) for token in ids)


def _beginning(processor: Preprocessor, text: str, tokens: int | None) -> str:
    if tokens is None:
        return text
    starts = first_part(text, tokens, partial(_encoded, processor))[1].text_offsets
    assert starts is not None
    return text[: starts[tokens]] if tokens < len(starts) else text


def _encoded(processor: Preprocessor, text: str) -> Prompt:
    return processor.encode_alone(processor.text(text), offsets=True)


def _too_long(tokens: int, limit: int, param: str, advice: str) -> RequestError:
    message = (
        f"The prompt is too long: with `{param}` it has {tokens} tokens; the limit is {limit}."
    )
    return RequestError(f"{message} {advice}.", param, code="context_length_exceeded")
