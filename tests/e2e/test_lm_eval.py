"""lm-evaluation-harness against the real server. The examples are model-labelled.

It takes seconds to import, which only the process that runs these tests should pay.
"""

import numpy as np
import pytest
import torch

from tests.support.models import GPT2, SMOL
from tests.support.oracle import TOLERANCE, distributions, eager_model, hf_tokenizer

pytestmark = pytest.mark.usefixtures("loopback_only")

QUESTIONS = [
    {"text": "The United States of", "choices": ["America", "tea and toast"], "gold": 0},
    {"text": "At the café she ordered", "choices": ["a 🦉", "a crème brûlée"], "gold": 1},
    {"text": "One, two, three,", "choices": ["ten", "four, five", "four, nine"], "gold": 1},
]
PASSAGES = [
    {"text": "The wren is small and brown. It sings before dawn, and hides in the hedge all day."},
    {"text": "Thé vert, s'il vous plaît."},
]
OPENINGS = [{"text": "One, two, three,"}, {"text": "Once upon a time, there was a"}]
WINDOW = 12  # shorter than the first passage, so that the harness has to roll
NEW_TOKENS = 6


def get_model(name):
    from lm_eval.api import registry

    return registry.get_model(name)


def task(name, rows, output_type, metric, **settings):
    import datasets
    from lm_eval.api.task import ConfigurableTask

    data = datasets.DatasetDict(test=datasets.Dataset.from_list(rows))
    config = {
        "task": name,
        "custom_dataset": lambda **_: data,
        "test_split": "test",
        "output_type": output_type,
        "doc_to_text": "text",
        "doc_to_target": "text",
        "metric_list": [{"metric": metric}],
    }
    return ConfigurableTask(config=config | settings)


def answers(model, task, **options):
    """What the harness made of each of each example's replies, and its metrics."""
    import lm_eval

    name = task.config.task
    results = lm_eval.evaluate(model, {name: task}, bootstrap_iters=0, **options)
    samples = sorted(results["samples"][name], key=lambda sample: sample["doc_id"])
    return [sample["filtered_resps"] for sample in samples], results["results"][name]


def continuation_score(context, continuation):
    rows = distributions(GPT2, context + continuation)[len(context) - 1 : -1]
    return rows[np.arange(len(rows)), continuation].sum(), rows.argmax(1).tolist() == continuation


def check_choices(model):
    settings = {"doc_to_choice": "choices", "doc_to_target": "gold"}
    replies, metrics = answers(model, task("pick", QUESTIONS, "multiple_choice", "acc", **settings))
    tokenizer, correct, flags = hf_tokenizer(GPT2), [], set()
    for question, scores in zip(QUESTIONS, replies, strict=True):
        context, totals = tokenizer(question["text"]).input_ids, []
        for choice, (logprob, is_greedy) in zip(question["choices"], scores, strict=True):
            ids = tokenizer(" " + choice).input_ids
            total, greedy = continuation_score(context, ids)
            assert logprob == pytest.approx(total, rel=0, abs=TOLERANCE * len(ids))
            assert is_greedy == greedy
            totals.append(total)
            flags.add(greedy)
        correct.append(np.argmax(totals) == question["gold"])
    assert flags == {True, False}
    assert metrics["acc,none"] == pytest.approx(np.mean(correct))


def greedy_text(name, ids, count):
    output = eager_model(name).generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)
    return hf_tokenizer(name).decode(output[0, len(ids) :], skip_special_tokens=True)


def generations(model, **options):
    limits = {"until": [" five"], "max_gen_toks": NEW_TOKENS, "do_sample": False}
    opened = task("write", OPENINGS, "generate_until", "exact_match", generation_kwargs=limits)
    return [text for [text] in answers(model, opened, **options)[0]]


def expected_generations(count):
    tokenizer = hf_tokenizer(GPT2)
    texts = [greedy_text(GPT2, tokenizer(row["text"]).input_ids, count) for row in OPENINGS]
    assert [" five" in text for text in texts] == [True, False]
    return [text.partition(" five")[0] for text in texts]


@pytest.fixture(params=["huggingface", "remote"])
def completions(request, server, only_gpt2):
    """The harness picks the remote tokenizer exactly when the server has /tokenizer_info."""
    url = f"{(only_gpt2 if request.param == 'remote' else server).url}/v1/completions"

    def connect(**options):
        model = get_model("local-completions")(model=GPT2, base_url=url, **options)
        assert model.tokenizer_backend == request.param
        return model

    return connect


@pytest.mark.parametrize("options", [{}, {"batch_size": 4, "num_concurrent": 2}])
def test_loglikelihood(completions, options):
    check_choices(completions(**options))


def test_rolling_perplexity(completions):
    from lm_eval.utils import get_rolling_token_windows

    rolled = task("read", PASSAGES, "loglikelihood_rolling", "bits_per_byte")
    replies, metrics = answers(completions(max_length=WINDOW + 2), rolled)
    tokenizer, totals, window_counts = hf_tokenizer(GPT2), [], []
    for passage, [logprob] in zip(PASSAGES, replies, strict=True):
        ids = tokenizer(passage["text"]).input_ids
        windows = list(get_rolling_token_windows(ids, tokenizer.eos_token_id, WINDOW, 1))
        totals.append(
            sum(
                distributions(GPT2, seen)[np.arange(-len(targets), 0), targets].sum()
                for seen, targets in windows
            )
        )
        window_counts.append(len(windows))
        assert logprob == pytest.approx(totals[-1], rel=0, abs=TOLERANCE * len(ids))
    assert max(window_counts) > 1
    size = sum(len(passage["text"].encode()) for passage in PASSAGES)
    expected = -sum(totals) / size / np.log(2)
    assert metrics["bits_per_byte,none"] == pytest.approx(expected, rel=0, abs=TOLERANCE)


def test_generation(completions):
    assert generations(completions(batch_size=2)) == expected_generations(NEW_TOKENS)


def test_chat_completions(server):
    url, tokenizer = f"{server.url}/v1/chat/completions", hf_tokenizer(SMOL)
    model = get_model("local-chat-completions")(model=SMOL, base_url=url)
    for row, text in zip(OPENINGS, generations(model, apply_chat_template=True), strict=True):
        messages = [{"role": "user", "content": row["text"]}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert text == greedy_text(SMOL, ids, NEW_TOKENS).partition(" five")[0]


def test_gguf(only_gpt2):
    model = get_model("gguf")(base_url=only_gpt2.url)
    check_choices(model)
    # It sends no `max_tokens`, so OpenAI's default of 16 applies.
    assert generations(model) == [text.strip() for text in expected_generations(16)]
