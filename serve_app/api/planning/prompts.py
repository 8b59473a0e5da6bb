"""Turns a request's prompts into token ids that fit the model's window."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from logprobe_workers.messages.errors import too_long
from logprobe_workers.messages.jobs import Ids
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.requests import EncodeChoicesRequest, EncodeRequest, QuestionText
from logprobe_workers.text.tokens.decoding import Prompt, decode_prompt
from serve_app.api.planning.images import check_images
from serve_app.api.planning.limits import check_ids
from serve_app.api.planning.offload import off_loop_if_large
from serve_app.api.planning.requests import Concatenation, PromptInput, ScoreFrom, TextOptions
from serve_app.api.planning.service import ServedModel
from serve_app.settings import Settings


async def encode_prompts(
    inputs: Sequence[PromptInput],
    options: TextOptions,
    model: ServedModel,
    settings: Settings,
    must_fit: bool = True,
) -> list[Prompt]:
    """Encodes all texts and conversations in one call. Ids are used as given, and need none."""
    prompts: dict[int, Prompt] = {}
    texts: dict[int, str | Conversation] = {}
    for index, given in enumerate(inputs):
        if isinstance(given.source, str | Conversation):
            texts[index] = given.source
            continue
        assert isinstance(given.source, np.ndarray)
        ids = given.source if options.truncation is None else options.truncation.of(given.source)
        _check_given(ids, model, given.param)
        prompts[index] = Prompt(ids, images=given.images)
    if options.offsets and prompts:
        prompts = await off_loop_if_large(
            sum(len(prompt.ids) for prompt in prompts.values()),
            lambda: {at: _decoded(prompt, model) for at, prompt in prompts.items()},
        )
    if texts:
        check_images(texts.values(), model, settings)
        is_chat = any(isinstance(text, Conversation) for text in texts.values())
        special = not is_chat if options.special_tokens is None else options.special_tokens
        request = EncodeRequest(
            tuple(texts.values()),
            tuple(inputs[index].param for index in texts),
            settings.max_text_chars,
            special_tokens=special,
            offsets=options.offsets,
            must_fit=must_fit,
            truncation=options.truncation,
            as_text=is_chat if options.as_text is None else options.as_text,
            window=model.window,
            max_image_pixels=settings.max_image_pixels,
        )
        prompts |= zip(texts, await model.workers.encode(request), strict=True)
    return [prompts[index] for index in range(len(inputs))]


async def join_prompts(
    inputs: Sequence[PromptInput], options: TextOptions, model: ServedModel, settings: Settings
) -> list[PromptInput]:
    """Replaces each prompt that is made of several parts by its ids."""
    joined = list(inputs)
    questions = {at: p.source for at, p in enumerate(inputs) if isinstance(p.source, QuestionText)}
    if questions:
        check_question_ids(tuple(questions.values()), model)
        check_images((question.prompt for question in questions.values()), model, settings)
        request = EncodeChoicesRequest(
            tuple(questions.values()),
            settings.max_text_chars,
            options.special_tokens,
            as_text=options.as_text,
            window=model.window,
            max_image_pixels=settings.max_image_pixels,
        )
        for at, answer in zip(questions, await model.workers.encode_choices(request), strict=True):
            context, continuations = answer.question.context, answer.question.choices
            ids = np.concatenate([context, *continuations])
            score_from = inputs[at].score_from or ScoreFrom(len(context))
            images = answer.question.images
            joined[at] = replace(inputs[at], source=ids, score_from=score_from, images=images)
    parts = {
        at: [PromptInput(part, prompt.param) for part in prompt.source.parts]
        for at, prompt in enumerate(inputs)
        if isinstance(prompt.source, Concatenation)
    }
    heads = await encode_prompts([row[0] for row in parts.values()], options, model, settings)
    later = [part for row in parts.values() for part in row[1:]]
    tails = iter(await encode_prompts(later, TextOptions(special_tokens=False), model, settings))
    for (at, row), head in zip(parts.items(), heads, strict=True):
        ids = np.concatenate([head.ids, *(next(tails).ids for _ in row[1:])])
        joined[at] = replace(inputs[at], source=ids)
    return joined


def check_question_ids(questions: Sequence[QuestionText], model: ServedModel) -> None:
    checked: set[int] = set()  # many questions can share one tuple of choices
    for question in questions:
        if isinstance(question.prompt, np.ndarray):
            _check_given(question.prompt, model, question.param)
        if id(question.choices) not in checked:
            checked.add(id(question.choices))
            if ids := [choice for choice in question.choices if not isinstance(choice, str)]:
                _check_given(max(ids, key=len), model, question.choices_param)
                check_ids(np.concatenate(ids), model, question.choices_param)


def _decoded(prompt: Prompt, model: ServedModel) -> Prompt:
    return replace(decode_prompt(prompt.ids, model.vocabulary), images=prompt.images)


def _check_given(ids: Ids, model: ServedModel, param: str) -> None:
    if len(ids) > model.window:
        raise too_long(len(ids), model.window, param)
    check_ids(ids, model, param)
