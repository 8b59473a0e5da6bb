"""`POST /v1/decisions`: OpenAI's predicate, choice and score questions, answered as choices."""

from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import BeforeValidator, Field, PlainValidator, StrictBool, StrictStr, ValidationInfo
from typing_extensions import TypedDict

from logprobe_workers.messages.errors import invalid
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.requests import QuestionText
from serve_app.api.dialects.fields.base import ModelFields
from serve_app.api.dialects.fields.content import Content, images_in, parse_content
from serve_app.api.http.body import Fields, NeutralValues, length_at_most
from serve_app.api.planning.choices import score_choices, softmax
from serve_app.api.planning.requests import ChoicesRequest, PromptInput, TextOptions
from serve_app.api.planning.service import Service
from serve_app.api.replies.usage import InputOutputUsage, input_output_usage

_TEXT_KEYS = dict.fromkeys(("input_text", "output_text", "text"), "text") | {"refusal": "refusal"}


def _part_text(part: Any, _: int = 0) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "input_json" and "data" in part:
        return orjson.dumps(part["data"]).decode()
    text = part.get(_TEXT_KEYS.get(kind)) if isinstance(kind, str) else None
    if not isinstance(text, str):
        raise ValueError(f"a part of the type {str(kind)[:40]!r} is not supported here")
    return text


def _parse_content(value: Any, info: ValidationInfo) -> Content:
    return parse_content(value, _part_text).checked_for(info.data.get("role"))


Text = Annotated[
    str,
    BeforeValidator(
        lambda value: "\n".join(map(_part_text, value)) if isinstance(value, list) else value,
        json_schema_input_type=str | list[dict[str, Any]],
    ),
]


class InputMessage(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        Content, PlainValidator(_parse_content, json_schema_input_type=str | list[dict[str, Any]])
    ]


class Option(Fields):
    value: StrictStr | StrictBool
    description: str = ""


class Level(Fields):
    label: str
    description: str = ""


class _Question(Fields):
    instructions: Text
    name: str | None = None


class Predicate(_Question):
    type: Literal["predicate"]


_SEVERAL = Field(min_length=2, fail_fast=True)


class Choice(_Question):
    type: Literal["choice"]
    choices: Annotated[list[Option], _SEVERAL, length_at_most("max_choices", "options")]


class Score(_Question):
    type: Literal["score"]
    levels: Annotated[list[Level], _SEVERAL, length_at_most("max_choices", "options")]


Question = Annotated[Predicate | Choice | Score, Field(discriminator="type")]


class DecisionBody(ModelFields):
    input: Annotated[
        list[InputMessage],
        Field(min_length=1, max_length=65_536, fail_fast=True),
        BeforeValidator(
            lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value,
            json_schema_input_type=str | list[InputMessage],
        ),
    ]
    questions: Annotated[
        list[Question],
        Field(min_length=1, fail_fast=True),
        length_at_most("max_prompts", "questions"),
    ]

    unsupported: ClassVar[NeutralValues] = {"logprobs_temperature": (1,)}


class PredicateAnswer(TypedDict):
    type: Literal["predicate"]
    name: str | None
    probability: float


class OptionProbability(TypedDict):
    value: str | bool
    probability: float


class ChoiceAnswer(TypedDict):
    type: Literal["choice"]
    name: str | None
    choice: str | bool
    confidence: float
    probabilities: list[OptionProbability]


class LevelProbability(TypedDict):
    value: int
    label: str
    probability: float


class ScoreAnswer(TypedDict):
    type: Literal["score"]
    name: str | None
    score: float
    confidence: float
    probabilities: list[LevelProbability]


Answer = PredicateAnswer | ChoiceAnswer | ScoreAnswer


class Decisions(TypedDict):
    model: str
    answers: list[Answer]
    usage: InputOutputUsage


async def decide(body: DecisionBody, service: Service) -> Decisions:
    """Answer questions about a text or images, with probabilities."""
    is_chat = (await service.resolve(body.model)).tokenizer.chat_template is not None
    scores = await score_choices(to_request(body, is_chat), service)
    answers = [
        _answer(question, softmax(scored.logprobs).tolist())
        for question, scored in zip(body.questions, scores.questions, strict=True)
    ]
    return Decisions(
        model=scores.model.name, answers=answers, usage=input_output_usage(scores.counts)
    )


def to_request(body: DecisionBody, is_chat: bool) -> ChoicesRequest:
    """Words the questions for a chat model, or for a base model."""
    opening = _opening(body.input, is_chat)
    alone = QuestionText(opening, (), ending=_ending("", is_chat)).whole_prompt()
    return ChoicesRequest(
        model=body.model,
        salt=body.salt,
        questions=tuple(
            _question(opening, question, f"questions[{index}]", is_chat)
            for index, question in enumerate(body.questions)
        ),
        param="questions",
        text=TextOptions(as_text=True),
        # An option is scored with its ending, so that one which begins another gains nothing.
        terminator="" if is_chat else "\n",
        require_eos=is_chat,
        shared_prompt=PromptInput(alone, "input"),
    )


def _options(question: Question) -> list[tuple[str, str]]:
    """Each option's text and description."""
    if isinstance(question, Predicate):
        return [("Yes", ""), ("No", "")]
    if isinstance(question, Score):
        return [(level.label, level.description) for level in question.levels]
    # Beside booleans strings are quoted, so that true and "true" stay apart.
    mixed = any(isinstance(option.value, bool) for option in question.choices)
    return [
        (orjson.dumps(option.value).decode() if mixed else str(option.value), option.description)
        for option in question.choices
    ]


def _question(
    opening: str | Conversation, question: Question, param: str, is_chat: bool
) -> QuestionText:
    options = _options(question)
    texts = [text for text, _ in options]
    if not all(texts) or len(set(texts)) < len(texts):
        raise invalid(param, "has an empty or a repeated option")
    listing = "\n".join(f"- {text}: {about}" if about else f"- {text}" for text, about in options)
    wording = f"{question.instructions}\nAnswer with exactly one of these options:\n{listing}"
    choices = tuple(text if is_chat else f" {text}" for text in texts)
    return QuestionText(opening, choices, param, param, _ending(wording, is_chat))


def _opening(messages: list[InputMessage], is_chat: bool) -> str | Conversation:
    """What every question begins with: the input, so that it is computed once."""
    images = images_in((message.content for message in messages), "input")
    if not (is_chat or images):
        return "".join(f"{message.content.text}\n\n" for message in messages)
    turns = [{"role": message.role, "content": message.content.text} for message in messages]
    if turns[-1]["role"] == "user":  # many templates insist that roles alternate
        turns[-1]["content"] += "\n\n"
    else:
        turns.append({"role": "user", "content": ""})
    return Conversation(tuple(turns), param="input", images=images)


def _ending(wording: str, is_chat: bool) -> str:
    return wording if is_chat else f"{wording}\nAnswer:"


def _answer(question: Question, shares: list[float]) -> Answer:
    name, confidence = question.name, max(shares)
    if isinstance(question, Predicate):
        return PredicateAnswer(type="predicate", name=name, probability=shares[0])
    if isinstance(question, Choice):
        pairs = zip(question.choices, shares, strict=True)
        options = [OptionProbability(value=option.value, probability=p) for option, p in pairs]
        best = options[shares.index(confidence)]["value"]
        return ChoiceAnswer(
            type="choice", name=name, choice=best, confidence=confidence, probabilities=options
        )
    levels = [
        LevelProbability(value=value, label=level.label, probability=p)
        for value, (level, p) in enumerate(zip(question.levels, shares, strict=True))
    ]
    mean = sum(value * p for value, p in enumerate(shares))
    return ScoreAnswer(
        type="score", name=name, score=mean, confidence=confidence, probabilities=levels
    )
