import pytest

from tests.support.local import local_server
from tests.support.oracle import hf_tokenizer
from tests.support.talkers import save_talker


@pytest.fixture(scope="package")
def tokenizer(tiny_folder):
    return hf_tokenizer(tiny_folder)


@pytest.fixture(scope="package")
def limited(tiny_folder):
    limits = {"max_prompts": 3, "max_text_chars": 40, "max_reported_values": 100}
    limits |= {"max_top_logprobs": 4, "max_stop_strings": 2, "max_grammar_bytes": 30}
    with local_server(tiny_folder, enable_tokenizer_info_endpoint=True, **limits) as api:
        yield api


@pytest.fixture(scope="package")
def talker(tmp_path_factory):
    with local_server(folder := save_talker(tmp_path_factory.mktemp("talker"))) as api:
        api.folder = folder
        yield api
