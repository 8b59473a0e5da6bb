from functools import cache

import pytest

from logprobe_workers.messages.options import ModelOptions
from logprobe_workers.text.service import TextService
from tests.support.models import GPT2, PYTHIA, SMOL


@pytest.fixture(scope="package")
def service_for(tiny_folder):
    names = {"gpt2": GPT2, "smol": SMOL, "pythia": PYTHIA, "sentencepiece": tiny_folder}
    return cache(lambda kind: TextService(ModelOptions(model=names[kind])))
