"""Each family's images through the whole engine, against eager transformers and its processor."""

import pytest

from tests.engine.vision.support import (
    SeeingBench,
    ask,
    assert_choices_match,
    assert_echoes_match,
    choices,
    echo,
    is_text,
    loaded,
    numbers,
)
from tests.support.bench import job
from tests.support.seeing import SEEING

pytestmark = pytest.mark.parametrize("name", SEEING)

FIRST, SECOND, TALL = (0,), (1,), (2, 16, 40)


def test_one_image_two_images_and_text_share_their_steps(name):
    prompts = [
        ask(name, FIRST, "Is it a wren?"),
        ask(name, "The owl", TALL, "and the pea", SECOND, "are white."),
        ask(name, "Snow is white."),
    ]
    bench = SeeingBench(loaded(name))
    assert_echoes_match(bench.run(echo(name, *prompts)), name, *prompts)
    assert bench.stats.encoded_images == 3


def test_two_images_of_one_size_share_no_number(name):
    first, second = (ask(name, image, "Is it a wren?") for image in (FIRST, SECOND))
    assert first.ids.tolist() == second.ids.tolist()
    [placed], bench = first.images, SeeingBench(loaded(name))
    together = bench.run(echo(name, first, second, max_tokens=1))
    assert_echoes_match(together, name, first, second)
    left, right = (report.scored["logprobs"][placed.stop - 1 :] for report in together)
    assert (left != right).all()
    assert bench.stats.computed_tokens == 2 * len(first.ids) - placed.start
    [as_text] = bench.run(job(first.ids, top_k=0))
    assert as_text.computed == len(first.ids) - placed.start


def test_questions_and_labels_branch_behind_a_cached_image(name):
    first, *others = (ask(name, FIRST, text) for text in ("Is it a wren?", "Snow?", "A pear?"))
    bench = SeeingBench(loaded(name))
    bench.run(echo(name, first))
    behind = len(others[0].ids) - first.images[0].stop
    assert_echoes_match(reports := bench.run(echo(name, others[0])), name, others[0])
    assert 0 < reports[0].computed <= behind
    assert_choices_match(bench.run(choices(first, *others)), name, first, *others)
    assert bench.stats.encoded_images == 1


@pytest.mark.parametrize("step_tokens", [1, 5])
def test_a_prompt_cut_between_steps_has_the_same_bits(name, step_tokens):
    seen = ask(name, "The owl", TALL, "and the pea", SECOND, "are white.")
    whole = SeeingBench(loaded(name)).run(echo(name, seen))
    bench = SeeingBench(loaded(name), step_tokens=step_tokens, feature_tokens=0)
    bench.add(echo(name, ask(name, FIRST, "Snow?"), ask(name, "Snow is white.")))
    cut = bench.run(echo(name, seen))
    assert_echoes_match(cut, name, seen)
    assert numbers(cut) == numbers(whole)


def test_an_image_costs_no_head_rows_and_has_no_scores(name):
    seen, bench = ask(name, FIRST, "Is it a wren?"), SeeingBench(loaded(name))
    [report] = bench.run(echo(name, seen, max_tokens=0))
    assert bench.stats.head_rows == is_text(seen).sum()
    assert ((report.scored["logprobs"] < 0) == is_text(seen)).all()


def test_an_image_whose_end_was_evicted_has_the_same_bits(name):
    seen = ask(name, FIRST, "Is it a wren?")
    [placed], bench = seen.images, SeeingBench(loaded(name), slots=len(seen.ids) + 4)
    before = bench.run(echo(name, seen, max_tokens=1))
    middle = (placed.start + placed.stop) // 2
    bench.run(job(range(300, 300 + bench.stats.slots - middle), top_k=0))
    [after] = bench.run(echo(name, seen, max_tokens=1))
    # A recurrent state is not kept within an image.
    assert after.computed == len(seen.ids) - (0 if name == "qwen3_5" else middle)
    assert numbers([after]) == numbers(before)
