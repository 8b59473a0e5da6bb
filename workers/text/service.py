"""The tokenizer service: everything that needs the tokenizer itself."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from logprobe_workers.checkpoints.checkpoint import open_checkpoint
from logprobe_workers.messages.errors import RequestError, invalid, too_long
from logprobe_workers.messages.identity import digest_of, model_changed
from logprobe_workers.messages.images import CannotSeeError, Image
from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.messages.replies import ParserState
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.chat.escaping import find_escaper
from logprobe_workers.text.chat.probes import PromptAdjustment
from logprobe_workers.text.chat.rendering import Renderer
from logprobe_workers.text.chat.start_token import find_start_id
from logprobe_workers.text.chat.template import ChatTemplate
from logprobe_workers.text.images.placing import ImagePlacer
from logprobe_workers.text.pairs import Reranker
from logprobe_workers.text.preprocessor import Preprocessor
from logprobe_workers.text.questions import QuestionJoiner
from logprobe_workers.text.replies.regions import state_after
from logprobe_workers.text.replies.reply_formats import find_format
from logprobe_workers.text.requests import (
    EncodeChoicesRequest,
    EncodeRequest,
    JoinedQuestion,
    Pair,
    QuestionText,
    TokenizerInfo,
    images_of,
)
from logprobe_workers.text.sight import Sight
from logprobe_workers.text.tokens.decoding import Prompt
from logprobe_workers.text.tokens.encoding import Encoder
from logprobe_workers.text.tokens.escaping import Escaper, mask_stand_ins
from logprobe_workers.text.tokens.loading import load_tokenizer
from logprobe_workers.text.tokens.truncating import pretruncate


class TextService:
    def __init__(self, options: ModelOptions) -> None:
        checkpoint = open_checkpoint(options, weights=False)
        tokenizer, vocabulary = load_tokenizer(checkpoint, options)
        self._tokenizer = tokenizer
        self._encoder = Encoder(tokenizer, vocabulary)
        template = ChatTemplate(tokenizer, checkpoint.tokenizer_path, options.chat_template)
        self._renderer = Renderer(template)
        rerank = None
        if options.rerank_template is not None:
            rerank = ChatTemplate(
                tokenizer, checkpoint.tokenizer_path, options.rerank_template, "rerank_template"
            )
        self._reranker = Reranker(template, rerank, options.rerank_tokens, vocabulary)
        probes = self._renderer.probes
        reply_format = find_format(
            options.response_template,
            tokenizer,
            template.source_for_tools or "",
            probes,
            vocabulary,
        )
        # The templates belong to the identity, as the checkpoint's files do.
        templates = template.source, rerank and rerank.source, options.rerank_tokens
        splitting = options.response_template and repr(reply_format.template)
        identity = digest_of(
            checkpoint.contents.descriptions, checkpoint.window, templates, splitting
        )
        start_id = find_start_id(tokenizer, vocabulary, probes)
        self._sight, cannot_see_because = None, None
        try:
            self._sight = Sight(checkpoint, tokenizer, options, self._renderer)
        except CannotSeeError as error:
            cannot_see_because = str(error)
        self.info = TokenizerInfo(
            vocabulary=vocabulary,
            window=checkpoint.window,
            commit=checkpoint.commit,
            identity=identity,
            start_id=start_id,
            start_token=None if start_id is None else tokenizer.convert_ids_to_tokens(start_id),
            bos_token=tokenizer.bos_token,
            eos_token=tokenizer.eos_token,
            pad_token=tokenizer.pad_token,
            chat_template=template.source,
            turn_end_id=self._turn_end_id(),
            adds_leading_space=self._adds_leading_space(),
            shows_tools=probes.shows_tools,
            shows_calls=bool(probes.written_call),
            reply_format=reply_format,
            cannot_see_because=cannot_see_because,
        )

    def encode(self, request: EncodeRequest) -> list[Prompt]:
        processor = self._processor(
            request, request.as_text, any(map(_uses_tools, request.sources))
        )
        placer = self._placer(request, request.sources)
        seeing = self._seeing(processor, placer)
        sources = [
            (source, param, seeing if placer and images_of(source) else processor)
            for source, param in zip(request.sources, request.params, strict=True)
        ]
        texts = [_text_to_encode(source, param, request, own) for source, param, own in sources]
        prompts = []
        encoded = processor.encoder.encode(
            texts, special_tokens=request.special_tokens, offsets=request.offsets
        )
        for (source, param, processor), whole in zip(sources, encoded, strict=True):
            processor.check_known(whole.ids, param)
            prompt = replace(whole, text=processor.encoder.restore(whole.text))
            if placer is not None:
                prompt = replace(
                    prompt, images=processor.place(whole.ids, images_of(source), param)
                )
            prompt = _fit(prompt, param, request, processor) if request.must_fit else prompt
            cut = request.truncation if len(prompt.ids) < len(whole.ids) else None
            if isinstance(source, Conversation) and source.is_split and (not cut or cut.keeps_end):
                turn = processor.reply_prefix(source)[-len(prompt.text) if cut else 0 :]
                prompt = replace(prompt, parser_state=self._parser_state(turn, processor))
            prompts.append(prompt)
        return prompts

    def encode_choices(self, request: EncodeChoicesRequest) -> list[JoinedQuestion]:
        placer = self._placer(request, (question.prompt for question in request.questions))

        def processor(sees: bool, as_text: bool, uses_tools: bool = False) -> Preprocessor:
            usual = self._processor(request, as_text, uses_tools)
            return self._seeing(usual, placer if sees else None)

        joiner = cache(lambda *kind: QuestionJoiner(request, processor(*kind), self._end_ids))
        pair_encoder = cache(
            lambda sees: self._reranker.pair_encoder(processor(sees, bool(request.as_text)))
        )

        def join_one(question: QuestionText) -> JoinedQuestion:
            sees = bool(placer and images_of(question.prompt))
            if isinstance(question.prompt, Pair):
                return JoinedQuestion(pair_encoder(sees)(question.prompt, question.param), "")
            is_chat = isinstance(question.prompt, Conversation)
            if isinstance(question.prompt, Conversation) and not self.info.shows_calls:
                _refuse_calls(question.prompt)
            as_text = is_chat if request.as_text is None else request.as_text
            return joiner(sees, as_text, _uses_tools(question.prompt)).join(question)

        answer, ids = [], 0
        for question in request.questions:
            answer.append(joined := join_one(question))
            ids += joined.question.tokens
            if request.most_ids is not None and ids >= request.most_ids:
                break
        return answer

    def with_inputs(self, image: Image) -> Image:
        """Returns an image of a job with its inputs."""
        if self._sight is None:
            raise model_changed()
        return self._sight.with_inputs(image)

    def _placer(
        self, request: EncodeRequest | EncodeChoicesRequest, sources: Iterable[object]
    ) -> ImagePlacer | None:
        """Returns what places the request's images, if it has any."""
        if self._sight is None or not (seen := list(filter(images_of, sources))):
            return None
        for source in seen:
            self._sight.check_tools(source)
        return self._sight.placer(request)

    def _seeing(self, processor: Preprocessor, placer: ImagePlacer | None) -> Preprocessor:
        return self._sight.seeing(processor, placer) if self._sight and placer else processor

    def _parser_state(self, turn: str, processor: Preprocessor) -> ParserState:
        """Parses the reply's prefix. Escaped text is no delimiter, but may be in an open call."""
        state = state_after(mask_stand_ins(turn), self.info.reply_format.template)
        return replace(state, text=processor.encoder.restore(turn[len(turn) - len(state.text) :]))

    def _processor(
        self, request: EncodeRequest | EncodeChoicesRequest, as_text: bool, uses_tools: bool = False
    ) -> Preprocessor:
        facts = self.info.start_id, request.window or self.info.window, request.max_chars
        if not (as_text or uses_tools):
            return Preprocessor(self._renderer, self._encoder, None, *facts)
        return Preprocessor(
            self._renderer, self._escaped_encoder, self._escaper, *facts, not as_text
        )

    @cached_property
    def _escaper(self) -> Escaper:
        return find_escaper(self._tokenizer, self._renderer.probes)

    @cached_property
    def _escaped_encoder(self) -> Encoder:
        return self._encoder.for_escaped_text(self._escaper)

    @cached_property
    def _end_ids(self) -> tuple[int | None, int | None]:
        """The tokens that end a text, and a chat's reply."""
        eos_ids = self.info.vocabulary.eos_ids
        usual = (self._tokenizer.eos_token_id, *sorted(eos_ids))
        closing = self._encoder.encode_continuation(self._renderer.probes.closing)
        of_text, of_reply = (
            next((token for token in candidates if token in eos_ids), None)
            for candidates in (usual, (*closing, *usual))
        )
        return of_text, of_reply if self.info.turn_end_id is None else self.info.turn_end_id

    def _turn_end_id(self) -> int | None:
        vocabulary = self._encoder.vocabulary
        closing = self._encoder.encode_continuation(self._renderer.probes.closing)
        written = (t for t in closing if t < len(vocabulary) and vocabulary.pieces[t].strip())
        return first if (first := next(written, None)) in vocabulary.special_ids else None

    def _adds_leading_space(self) -> bool:
        """Whether a reply's first space is the template's, or one that the tokenizer adds."""
        probes = self._renderer.probes
        prompt, adjustment = probes.generation_prompt, probes.prompt_adjustment({})
        if (
            not prompt
            or prompt.endswith(" ")
            or adjustment not in (PromptAdjustment(), PromptAdjustment(added=" "))
        ):
            return False
        [whole] = self._encoder.encode(
            [f"{prompt}{adjustment.added}a"], special_tokens=False, offsets=False
        )
        return self._encoder.vocabulary.known_bytes(whole.ids[-2:]).endswith(b" a")


def _refuse_calls(conversation: Conversation) -> None:
    """Refuses calls that the template would drop: the score would be another conversation's."""
    for place, message in enumerate(conversation.messages):
        if "tool_calls" in message:
            param = conversation.param_of(place, "tool_calls")
            raise RequestError(f"The model's chat template would drop `{param}`.", param)


def _uses_tools(source: object) -> bool:
    return isinstance(source, Conversation) and source.uses_tools


def _text_to_encode(
    source: str | Conversation, param: str, request: EncodeRequest, processor: Preprocessor
) -> str:
    must_fit = request.must_fit and not request.truncation
    processor.check_size(source, param, must_fit)
    processor.check_size(text := processor.text(source), param, must_fit)
    if not (request.must_fit and request.truncation) or images_of(source):
        return text
    return pretruncate(text, request.truncation, processor.encode_alone)


def _fit(prompt: Prompt, param: str, request: EncodeRequest, processor: Preprocessor) -> Prompt:
    if not len(prompt.ids):
        start = np.zeros(1, np.int64)
        return Prompt(processor.start(param), prompt.text, start, start, prompt.byte_length)
    if request.truncation is not None and len(prompt.ids) > request.truncation.tokens:
        if prompt.images:
            problem = f"would cut `{param}`, which has {len(prompt.ids)} tokens, and images"
            raise invalid("truncate_prompt_tokens", f"{problem}; such a prompt is never cut")
        prompt = processor.encoder.truncate(prompt.ids, request.truncation)
    if len(prompt.ids) > processor.window:
        raise too_long(len(prompt.ids), processor.window, param)
    return prompt
