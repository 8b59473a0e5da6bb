from functools import cache

import pytest

from tests.support.models import GPT2, PYTHIA, SMOL
from workers.messages.options import ModelOptions
from workers.text.service import TextService


@pytest.fixture(scope="package")
def service_for(tiny_folder):
    names = {"gpt2": GPT2, "smol": SMOL, "pythia": PYTHIA, "sentencepiece": tiny_folder}
    return cache(lambda kind: TextService(ModelOptions(model=names[kind])))
