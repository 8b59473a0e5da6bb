"""lm-evaluation-harness's model `logprobe`, which importing this module registers.

It tokenises, cuts and rolls as the harness's `hf` model does, and so gives that one's numbers.
"""

import random
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any

import lm_eval.models  # noqa: F401  # the harness lists its own models only while none is registered
import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import (
    handle_stop_sequences,
    normalize_gen_kwargs,
    postprocess_generated_text,
)
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from more_itertools import constrained_batches, map_reduce
from tqdm import tqdm

from logprobe.aliases import Json
from logprobe.errors import InputError, LogprobeError
from logprobe.model import Model, connect, load
from logprobe.scoring.batches import gather_ordered
from logprobe.scoring.continuations import score_continuations
from logprobe.scoring.conversations import current_time
from logprobe.scoring.special_tokens import find_special_tokens

# Requests are tokenised and scored in rounds, which bounds their memory.
_ROUND_REQUESTS, _ROUND_CHARACTERS = 512, 1 << 20
_MAX_GEN_TOKS = 256
_QUOTED_CHARACTERS = 40


@register_model("logprobe")
class LogprobeLM(TemplateLM):  # type: ignore[misc]
    def __init__(
        self,
        pretrained: str | Model | None = None,
        base_url: str | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        think_end_token: str | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: Json | None = None,
        device: str | None = None,
        batch_size: object = None,  # the harness gives these two to every model
        max_batch_size: object = None,
        **options: Any,
    ) -> None:
        """`options` are those of `load` for `pretrained`, or of `connect` for `base_url`."""
        super().__init__()
        if not isinstance(think_end_token, str | None) or (enable_thinking and not think_end_token):
            raise LogprobeError("Give `think_end_token` as a text, such as </think>.")
        self._model = model = _open(pretrained, base_url, device, options)
        self.max_length = max_length or model.window
        if self.max_length > model.window:
            raise LogprobeError(f"`max_length` must be at most the model's {model.window}.")
        self._run, self._connection = model._background.run, model._connection
        self._special = self._run(partial(find_special_tokens, self._connection))
        self._adds_bos, self._think_end = add_bos_token, think_end_token
        self._thinks = enable_thinking
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._variables = {"template_time": current_time()} | (chat_template_args or {}) | thinking
        self._encoded: dict[str, list[int]] = {}  # the texts of this round, with no special tokens
        if prefix_token_id is None:
            [prefix_token_id] = self._plain_ids(self._special.bos or self._special.eos)
        self._prefix_id: int = prefix_token_id
        self._prefix = self._post("/detokenize", tokens=[prefix_token_id])["prompt"]

    @property
    def eot_token_id(self) -> int:
        return self._plain_ids(self._special.eos)[-1]

    @property
    def prefix_token_id(self) -> int:
        return self._prefix_id

    @property
    def tokenizer_name(self) -> str:
        return self._model.name.replace("/", "__")

    def get_model_info(self) -> Json:
        return {"model_fingerprint": self._model.fingerprint}

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self._special.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        render = partial(
            self._post,
            "/apply-template",
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            chat_template_kwargs=self._variables,
            special_tokens_as_text=False,
        )
        try:
            return str(render(messages=chat_history)["prompt"])
        except InputError as error:  # as `hf` does for a template that refuses the role
            reply = render(messages=[m for m in chat_history if m["role"] != "system"])
            warnings.warn(f"The system message is left out: {error}", stacklevel=2)
            return str(reply["prompt"])

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: object
    ) -> list[int]:
        ids, special = self._plain_ids(string), self._special
        if add_special_tokens is None:
            add_special_tokens = self._adds_bos is not False and not string.startswith(self._prefix)
        if not add_special_tokens:
            return ids
        needs_bos = self._adds_bos and special.bos and not special.opening
        return (
            (self._plain_ids(special.bos) if needs_bos else special.opening) + ids + special.closing
        )

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[Any]:
        if self._thinks:
            raise LogprobeError("`enable_thinking` is only for tasks that generate.")
        results = []
        for some in _rounds(requests, "loglikelihood", disable_tqdm):
            pairs = (request.args for request in some)
            self._encode_round(chain.from_iterable((a.rstrip(), a + b) for a, b in pairs))
            results += super().loglikelihood(some, disable_tqdm=True)
        return results

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], **unused: object
    ) -> list[tuple[float, bool]]:
        # `hf` refuses these too. A choice without tokens would have the probability 1, and win.
        if empty := [key for key, context, ids in requests if not (context and ids)]:
            ends = [text[-_QUOTED_CHARACTERS:] for text in empty[0] or ()]
            raise InputError(f"A context or its continuation has no token of its own: {ends}.")
        if (longest := max((len(ids) for _, _, ids in requests), default=0)) > self.max_length:
            raise InputError(f"A continuation has {longest} tokens, more than `max_length`.")
        # The last token is only predicted, so it does not count towards `max_length`.
        sequences = [
            (np.array((context + ids)[-self.max_length - 1 :], np.int64), len(ids))
            for _, context, ids in requests
        ]
        results = self._run(partial(score_continuations, self._model._reader, sequences))
        for (key, _, _), result in zip(requests, results, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        sums = []
        for some in _rounds(requests, "loglikelihood_rolling", disable_tqdm):
            self._encode_round(texts := [request.args[0] for request in some])
            windows = list(map(self._windows, texts))
            scored = iter(self._loglikelihood_tokens(list(chain.from_iterable(windows))))
            for text, own in zip(texts, windows, strict=True):
                sums.append(sum(logprob for logprob, _ in islice(scored, len(own))))
                self.cache_hook.add_partial("loglikelihood_rolling", (text,), sums[-1])
        return sums

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        results = []
        for some in _rounds(requests, "generate_until", disable_tqdm):
            self._encode_round(request.args[0] for request in some)
            groups = map_reduce(some, lambda request: repr(request.args[1]))
            written = {key: iter(self._generate(group)) for key, group in groups.items()}
            for request in some:
                results.append(next(written[repr(request.args[1])]))
                self.cache_hook.add_partial("generate_until", request.args, results[-1])
        return results

    def _generate(self, requests: list[Any]) -> list[str]:
        """Returns the texts for requests that share their settings."""
        settings: Any = normalize_gen_kwargs(requests[0].args[1], _MAX_GEN_TOKS)
        until = handle_stop_sequences(settings.pop("until"), self._special.eos)
        if (room := self.max_length - (count := settings.pop("max_gen_toks"))) < 1:
            raise InputError(f"`max_gen_toks` must be less than `max_length`, {self.max_length}.")
        if settings.pop("num_beams", 1) != 1:
            raise InputError("There is no beam search.")
        is_sampled = settings.pop("do_sample")
        samples = self._model.generate(
            [self._prompt_ids(request.args[0])[-room:] for request in requests],
            max_tokens=count,
            stop=list(filter(None, until)),
            seed=random.getrandbits(63) if is_sampled else None,  # which the harness has seeded
            progress=False,
            **{"temperature": 0.0} | settings,
        )
        # `hf` decodes the new tokens alone, which takes off a space that would begin a text.
        space = " " * self._special.adds_leading_space
        texts = (sample.text.removeprefix(space) for sample in samples)
        return [postprocess_generated_text(text, until, self._think_end) for text in texts]

    def _prompt_ids(self, text: str) -> list[int]:
        """To generate, `hf` looks for the tokenizer's BOS in the text, and not for the prefix."""
        has_bos = bool(self._special.bos) and text.startswith(self._special.bos)
        ids = self.tok_encode(text, self._adds_bos is not False and not has_bos)
        return ids or [self._prefix_id]

    def _windows(self, text: str) -> list[tuple[None, list[int], list[int]]]:
        rolling = get_rolling_token_windows(
            self.tok_encode(text), self._prefix_id, self.max_length, 1
        )
        return [(None, context, ids) for context, ids in map(make_disjoint_window, rolling)]

    def _encode_round(self, texts: Iterable[str]) -> None:
        """Tokenises texts together, for which the harness will ask one at a time."""
        distinct, post = list(dict.fromkeys(texts)), self._connection.post
        work = (post("/tokenize", prompt=text, add_special_tokens=False) for text in distinct)
        replies = self._run(partial(gather_ordered, work, 2 * self._connection.concurrency))
        self._encoded = {
            text: reply["tokens"] for text, reply in zip(distinct, replies, strict=True)
        }

    def _plain_ids(self, text: str) -> list[int]:
        if text not in self._encoded:
            self._encoded[text] = self._post("/tokenize", prompt=text, add_special_tokens=False)[
                "tokens"
            ]
        return self._encoded[text]

    def _post(self, path: str, **fields: Any) -> Json:
        return self._run(partial(self._connection.post, path, **fields))


def _open(
    pretrained: str | Model | None, base_url: str | None, device: str | None, options: Json
) -> Model:
    if (pretrained is None) == (base_url is None):
        raise LogprobeError("Give --model_args either pretrained=MODEL or base_url=URL.")
    if isinstance(pretrained, Model):
        return pretrained
    if pretrained is None:  # the harness's API models take the address of a route
        return connect(str(base_url).removesuffix("/completions").removesuffix("/chat"), **options)
    if device not in (None, "cpu", "cuda", "cuda:0"):
        raise LogprobeError("--device must be cpu or cuda; CUDA_VISIBLE_DEVICES chooses the GPU.")
    # The harness says cuda:0 unless told otherwise, and `hf` takes the CPU if there is none.
    return load(str(pretrained), device="cpu" if device == "cpu" else "auto", **options)


def _rounds(requests: Sequence[Any], kind: str, is_quiet: bool) -> Iterable[list[Any]]:
    def characters(request: Any) -> int:
        return len(request.args[0])

    rounds = constrained_batches(requests, _ROUND_CHARACTERS, _ROUND_REQUESTS, characters, False)
    with tqdm(total=len(requests), desc=f"Running {kind} requests", disable=is_quiet) as bar:
        for some in rounds:
            yield list(some)
            bar.update(len(some))
