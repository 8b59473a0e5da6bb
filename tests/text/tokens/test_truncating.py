"""A text that is cut before it is tokenised keeps the ids that it has when tokenised whole."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from logprobe_workers.text.requests import EncodeRequest
from logprobe_workers.text.tokens.truncating import Truncation
from tests.support.tokenising import tokenised_characters
from tests.text.tokens.test_prefix_reuse import PIECES

RUNS = st.builds(str.__mul__, st.sampled_from(PIECES), st.sampled_from([1, 2, 3, 41, 301, 1501]))
TEXTS = st.lists(RUNS, min_size=3, max_size=8).map("".join)


@pytest.mark.parametrize("kind", ["gpt2", "smol", "pythia", "sentencepiece"])
@settings(max_examples=50)
@given(TEXTS, st.integers(1, 30), st.booleans(), st.booleans())
def test_truncated_ids_are_those_of_the_whole(service_for, kind, text, tokens, keeps_end, special):
    service, truncation = service_for(kind), Truncation(tokens, keeps_end)
    text = "<s>" + text
    [whole] = service._encoder.encode([text], special_tokens=special, offsets=False)
    [cut] = service.encode(EncodeRequest((text,), ("",), 10**6, special, truncation=truncation))
    is_cut = len(whole.ids) > tokens
    expected = service._encoder.truncate(whole.ids, truncation) if is_cut else whole
    assert cut.ids.tolist() == expected.ids.tolist()


@pytest.mark.parametrize("keeps_end", [False, True])
def test_what_is_dropped_is_not_tokenised(service_for, keeps_end):
    service, cut = service_for("gpt2"), Truncation(100, keeps_end)
    with tokenised_characters() as counts:
        [prompt] = service.encode(EncodeRequest(("an owl " * 10**5,), ("",), 10**6, truncation=cut))
    assert len(prompt.ids) == 100
    assert sum(counts) < 5000
