"""`POST /v1/decisions`: OpenAI's predicate, choice and score questions, answered as choices."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

import orjson
from pydantic import BeforeValidator, Field, StrictBool, StrictStr

from logprobe_workers.messages.errors import RequestError
from logprobe_workers.messages.jobs import ChoicesJob, Views
from logprobe_workers.text.chat.conversation import Conversation
from logprobe_workers.text.requests import JoinRequest, QuestionText
from serve_app.api.fields.body import Fields, check_limit
from serve_app.api.fields.prompts import resolve_prompts
from serve_app.api.fields.views import ModelFields
from serve_app.api.planning.choice_scoring import naming, score_questions, shares, token_counts
from serve_app.api.planning.service import Service
from serve_app.api.replies.entries import Json

_TEXT_KEYS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}


def _part_text(part: Any) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "input_json" and "data" in part:
        return orjson.dumps(part["data"]).decode()
    text = part.get(_TEXT_KEYS.get(kind)) if isinstance(kind, str) else None
    if not isinstance(text, str):
        raise ValueError(f"only text and JSON parts are supported, not {str(kind)[:40]!r}")
    return text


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
    content: Text


class Option(Fields):
    value: StrictStr | StrictBool
    description: str = ""


class Level(Fields):
    label: str
    description: str = ""


class Asked(Fields):
    instructions: Text
    name: str | None = None


class Predicate(Asked):
    type: Literal["predicate"]

    def options(self) -> list[tuple[str, str]]:
        """Each option's text and description."""
        return [("Yes", ""), ("No", "")]

    def answer(self, probabilities: list[float]) -> Json:
        return {"probability": probabilities[0]}


class Choice(Asked):
    type: Literal["choice"]
    choices: list[Option] = Field(min_length=2, fail_fast=True)

    def options(self) -> list[tuple[str, str]]:
        # Beside booleans strings are quoted, so that true and "true" stay apart.
        mixed = any(isinstance(option.value, bool) for option in self.choices)
        return [
            (
                orjson.dumps(option.value).decode() if mixed else str(option.value),
                option.description,
            )
            for option in self.choices
        ]

    def answer(self, probabilities: list[float]) -> Json:
        pairs = list(zip(self.choices, probabilities, strict=True))
        best, confidence = max(pairs, key=lambda pair: pair[1])
        listed = [{"value": option.value, "probability": p} for option, p in pairs]
        return {"choice": best.value, "confidence": confidence, "probabilities": listed}


class Score(Asked):
    type: Literal["score"]
    levels: list[Level] = Field(min_length=2, fail_fast=True)

    def options(self) -> list[tuple[str, str]]:
        return [(level.label, level.description) for level in self.levels]

    def answer(self, probabilities: list[float]) -> Json:
        return {
            "score": sum(value * p for value, p in enumerate(probabilities)),
            "confidence": max(probabilities),
            "probabilities": [
                {"value": value, "label": level.label, "probability": p}
                for value, (level, p) in enumerate(zip(self.levels, probabilities, strict=True))
            ],
        }


Question = Annotated[Predicate | Choice | Score, Field(discriminator="type")]


class DecisionRequest(ModelFields):
    input: Annotated[
        list[InputMessage],
        Field(min_length=1, max_length=65_536, fail_fast=True),
        BeforeValidator(
            lambda value: [{"role": "user", "content": value}] if isinstance(value, str) else value,
            json_schema_input_type=str | list[InputMessage],
        ),
    ]
    questions: list[Question] = Field(min_length=1, max_length=65_536, fail_fast=True)

    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {"logprobs_temperature": (1,)}


async def decide(body: DecisionRequest, service: Service) -> Json:
    """Answer questions about a text, with probabilities."""
    model, settings = await service.resolve(body.model), service.settings
    check_limit(len(body.questions), settings.max_prompts, "questions", "questions")
    is_chat = model.tokenizer.chat_template is not None
    opening = _opening(body.input, is_chat)
    # Every question repeats the input, so an overlong one is refused before it is copied.
    alone = QuestionText(opening, (), _ending("", is_chat)).whole_prompt()
    [given] = await resolve_prompts(
        [alone], model, service, "input", special_tokens=False, as_text=True
    )
    questions = []
    for place, question in enumerate(body.questions):
        with naming(name := f"questions[{place}]"):
            questions.append(replace(_question(opening, question, is_chat, service), name=name))
    # An option is scored with its ending, so that one which begins another gains nothing by it.
    request = JoinRequest(
        tuple(questions),
        settings.max_text_chars,
        terminator="" if is_chat else "\n",
        require_eos=is_chat,
        repeated_tokens=len(given.ids) * len(questions),
        as_text=True,
    )
    scored = await score_questions(request, ChoicesJob((), Views(), salt=body.salt), model, service)
    asked, cached = token_counts(scored)
    return {
        "model": model.name,
        "answers": [
            {"type": question.type, "name": question.name}
            | question.answer(shares(result.logprobs).tolist())
            for question, result in zip(body.questions, scored, strict=True)
        ],
        "usage": {
            "input_tokens": asked,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": asked - cached},
            "output_tokens": 0,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": asked,
        },
    }


def _question(
    opening: str | Conversation, question: Question, is_chat: bool, service: Service
) -> QuestionText:
    options = question.options()
    texts = [text for text, _ in options]
    check_limit(len(texts), service.settings.max_choices, "questions", "options in one question")
    if not all(texts) or len(set(texts)) < len(texts):
        raise RequestError("`questions` has an empty or a repeated option.", "questions")
    listing = "\n".join(f"- {text}: {about}" if about else f"- {text}" for text, about in options)
    wording = f"{question.instructions}\nAnswer with exactly one of these options:\n{listing}"
    choices = tuple(text if is_chat else f" {text}" for text in texts)
    return QuestionText(opening, choices, _ending(wording, is_chat))


def _opening(messages: list[InputMessage], is_chat: bool) -> str | Conversation:
    """The input comes first, so that all questions share its computation."""
    if not is_chat:
        return "".join(f"{message.content}\n\n" for message in messages)
    turns = [{"role": message.role, "content": message.content} for message in messages]
    if turns[-1]["role"] == "user":  # many templates insist that roles alternate
        turns[-1]["content"] += "\n\n"
        return Conversation(tuple(turns))
    return Conversation((*turns, {"role": "user", "content": ""}))


def _ending(wording: str, is_chat: bool) -> str:
    return wording if is_chat else f"{wording}\nAnswer:"
