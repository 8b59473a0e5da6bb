import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from logprobe_workers.text.tokens.prefix_reuse import PrefixReusingEncoder
from tests.support.models import CORPUS

PIECES = [*" ".join(CORPUS).split(), *" \n\t.'1aA中🦜é", "e\u0301", "\r\n", "</s>", "<|im_end|>"]
RUNS = st.builds(str.__mul__, st.sampled_from(PIECES), st.sampled_from([1, 1, 2, 3, 40, 301]))
TEXTS = st.lists(RUNS, max_size=12).map("".join)


@pytest.mark.parametrize("kind", ["gpt2", "smol", "pythia", "sentencepiece"])
@given(TEXTS, st.lists(st.tuples(TEXTS, st.booleans()), min_size=2, max_size=4))
def test_a_reused_prefix_gives_the_tokens_of_the_whole_text(service_for, kind, shared, endings):
    encoder = service_for(kind)._encoder
    reusing = PrefixReusingEncoder(encoder)
    for ending, special in endings:
        text = " ".join(CORPUS * 3) + shared + ending
        [alone] = encoder.encode([text], special_tokens=special, offsets=True, closed=False)
        prompt = reusing.encode(text, special)
        np.testing.assert_array_equal(prompt.ids, alone.ids)
        np.testing.assert_array_equal(prompt.text_offsets, alone.text_offsets)
