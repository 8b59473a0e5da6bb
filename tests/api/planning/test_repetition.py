"""Requests whose questions repeat something that the body holds once."""

import gc
import pickle
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from logprobe_workers.text.requests import EncodeChoicesRequest, QuestionText
from tests.support.http import assert_same
from tests.support.local import local_server
from tests.support.models import CORPUS, TRIMMING_TEMPLATE, save_tiny_model
from tests.support.oracle import hf_tokenizer
from tests.support.serving import Scrape

DECISIONS, CHOICES = "/v1/decisions", "/v1/choices"
INPUT = " ".join(CORPUS * 20)
MOST_IDS = 10_000
OPTIONS = "Answer with exactly one of these options:\n- Yes\n- No"
REPEATING_TEMPLATE = "{% for m in messages + messages %}{{ m.content | trim }}</s>{% endfor %}"


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("wide"), max_position_embeddings=4096)


@pytest.fixture(scope="module")
def wide(wide_folder):
    with local_server(wide_folder) as api:
        yield api


@pytest.fixture(scope="module")
def narrow(wide_folder):
    limits = {"max_body_bytes": 8 * MOST_IDS, "max_backlog_tokens": 1000}
    with local_server(wide_folder, max_reported_values=MOST_IDS, **limits) as api:
        yield api


def predicates(count):
    return [{"type": "predicate", "instructions": f"Is it {number}?"} for number in range(count)]


@contextmanager
def spying(owner, name):
    """Yields the first argument and the result of each call of a method."""
    calls, method = [], getattr(owner, name)

    def spy(argument, *more):
        calls.append((argument, method(argument, *more)))
        return calls[-1][1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, spy)
        yield calls


def test_the_input_is_sent_and_tokenised_once_for_all_questions(wide):
    def cost(text):
        service = wide.workers.text
        with (
            spying(service, "encode_choices") as joins,
            spying(service._escaped_encoder._aligner, "byte_offsets") as texts,
        ):
            wide.post(DECISIONS, input=text, questions=predicates(30))
        return sum(len(pickle.dumps(sent)) for sent, _ in joins), sum(len(t) for t, _ in texts)

    once, twice = cost(INPUT), cost(f"{INPUT} {INPUT}")
    for before, after in zip(once, twice, strict=True):
        assert len(INPUT) <= after - before < 1.1 * len(INPUT)


@pytest.mark.parametrize("template", [TRIMMING_TEMPLATE, REPEATING_TEMPLATE, None])
@pytest.mark.parametrize("role", ["user", "system"])
def test_each_context_is_that_of_its_whole_prompt(tmp_path, template, role):
    tokenizer = hf_tokenizer(save_tiny_model(tmp_path, max_position_embeddings=4096))
    path = tmp_path / "chat_template.jinja"
    path.write_text(template) if template else path.unlink()
    text, instructions = f" {INPUT[:900]} \n", ["Is it?", "  Is it so? ", ""]
    questions = [{"type": "predicate", "instructions": asked} for asked in instructions]
    with local_server(str(tmp_path)) as api, spying(api.workers, "run") as jobs:
        api.post(DECISIONS, input=[{"role": role, "content": text}], questions=questions)
    [(job, _)] = jobs
    for asked, question in zip(instructions, job.questions, strict=True):
        wording = f"{asked}\n{OPTIONS}"
        if template is None:
            expected = tokenizer.encode(f"{text}\n\n{wording}\nAnswer: Yes\n")
        else:
            turns = [("user", f"{text}\n\n{wording}")]
            turns = turns if role == "user" else [(role, text), ("user", wording)]
            messages = [{"role": who, "content": content} for who, content in turns]
            prompt = tokenizer.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=True, tokenize=False
            )
            answer = " Yes" if template == TRIMMING_TEMPLATE else "Yes"  # as each writes its turns
            expected = tokenizer.encode(f"{prompt}{answer}</s>", add_special_tokens=False)
        assert [*question.context, *question.choices[0]] == expected


def test_repeated_ids_are_made_and_scored_a_round_at_a_time(wide, narrow):
    fields = {"input": INPUT, "questions": predicates(20), "cache_salt": "rounds"}
    with spying(narrow.workers, "run") as jobs:
        reply = narrow.post(DECISIONS, **fields)
    held = [sum(len(question.context) for question in job.questions[:-1]) for job, _ in jobs]
    assert max(held) < MOST_IDS < sum(held)
    assert_same(reply, wide.post(DECISIONS, **fields))


def test_the_contexts_of_earlier_rounds_are_not_kept(narrow, monkeypatch):
    join, contexts, kept = narrow.workers.text.encode_choices, [], []

    def count_kept(request):
        gc.collect()
        kept.append(sum(len(ids) for ref in contexts if (ids := ref()) is not None))
        answer = join(request)
        contexts.extend(weakref.ref(joined.question.context) for joined in answer)
        return answer

    monkeypatch.setattr(narrow.workers.text, "encode_choices", count_kept)
    narrow.post(DECISIONS, input=INPUT, questions=predicates(50))
    assert len(kept) > 2
    assert max(kept) < 2 * MOST_IDS


@pytest.mark.parametrize(
    "inherited",
    [{"choices": [INPUT]}, {"choices": [[9] * 1000]}, {"choices": ["a"], "terminator": "z" * 1000}],
    ids=["text", "ids", "terminator"],
)
def test_inherited_choices_are_refused_before_all_items_have_them(narrow, inherited):
    with spying(narrow.workers.text, "encode_choices") as joins:
        error = narrow.refusal(CHOICES, items=[{"prompt": "The"}] * 300, **inherited)
    assert f"the limit is {MOST_IDS}" in error["message"]
    assert sum(len(answer) for _, answer in joins) <= MOST_IDS // 1000


def test_copies_count_in_the_backlog_before_they_are_made(narrow, monkeypatch):
    service, joining, released = narrow.workers.text, threading.Event(), threading.Event()
    join, fields = service.encode_choices, {"input": INPUT, "questions": predicates(2)}

    def hold_the_first(request):
        if not joining.is_set():
            joining.set()
            assert released.wait(120)
        return join(request)

    monkeypatch.setattr(service, "encode_choices", hold_the_first)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(narrow.send, DECISIONS, **fields)
        try:
            assert joining.wait(120)
            calls = narrow.workers.tokenizer_calls
            narrow.refusal(DECISIONS, 429, **fields)
            assert narrow.workers.tokenizer_calls == calls
        finally:
            released.set()
    assert first.result().status_code == 200
    assert Scrape(narrow).total("backlog_tokens") == 0


def test_a_prompt_is_not_kept_for_each_choice(wide, monkeypatch):
    monkeypatch.setattr(
        "logprobe_workers.text.tokens.joining._TAIL_TOKENS", 4096
    )  # as when no tail can stand in
    monkeypatch.setattr("logprobe_workers.text.tokens.encoding._BATCH_CHARS", 0)
    question = QuestionText(INPUT, tuple(f" {number}" for number in range(60)))
    tracemalloc.start()
    try:
        [joined] = wide.workers.text.encode_choices(EncodeChoicesRequest((question,), 10**6))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 60 * joined.question.context.nbytes
