"""Feeds a runner prompts with images, by hand. All that they carry comes from transformers."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from logprobe_workers.checkpoints.checkpoint import has_causal_class
from logprobe_workers.engine.batch import NO_STATE, Features, Feed, Segment, StateMoves
from logprobe_workers.engine.pools import Pools
from logprobe_workers.engine.runners.packed import PackedRunner
from logprobe_workers.engine.startup.parts import with_parts
from tests.support.families import WINDOW
from tests.support.seeing import seeing_folder, seeing_oracle

SLOTS = 160


def language_model(name):
    """A new float32 copy, of the class that a server loads."""
    is_causal = has_causal_class(seeing_oracle(name).model.config)
    kind = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
    return kind.from_pretrained(seeing_folder(name), dtype=torch.float32).eval()


def unchecked_runner(name, hardware, slots=SLOTS):
    """On all of the hardware's parts, with no start-up comparison to leave one out."""
    model = language_model(name).to(hardware.backend.device)
    runner = PackedRunner(model, WINDOW, hardware.backend)
    runner.allocate(Pools(slots, 4, WINDOW, states=slots * bool(runner.costs.state)))
    runner.use(with_parts(hardware.backend, hardware.parts))
    return runner


@dataclass(frozen=True)
class Tokens:
    """A sequence, with a row in each field for each token."""

    ids: np.ndarray
    slots: np.ndarray
    is_image: np.ndarray
    features: torch.Tensor  # [tokens, levels, hidden], with zeros for text
    rope_positions: np.ndarray  # [tokens, 3]
    last_visible: np.ndarray
    expected: np.ndarray  # the oracle's log-distributions

    def sharing(self, other, count):
        """The sequence with its first tokens in the other's slots."""
        return replace(self, slots=np.concatenate([other.slots[:count], self.slots[count:]]))


@torch.inference_mode()
def tokens_of(name, seen, following=(), first_slot=0):
    oracle = seeing_oracle(name)
    model, ids = oracle.model.model, np.array([*seen.ids, *following])
    is_image, positions = ids == model.config.image_token_id, np.arange(len(ids))
    pixels = {key: x for key, x in seen.inputs.items() if key.startswith(("pixel", "image"))}
    features, rope_positions = torch.zeros(len(ids), 0, 0), positions[:, None].repeat(3, 1)
    if pixels:
        output = model.get_image_features(**pixels)
        levels = [output.pooler_output, *getattr(output, "deepstack_features", ())]
        rows = torch.stack([torch.cat(list(level)) for level in levels], dim=1)
        features = torch.zeros(len(ids), *rows.shape[1:])
        features[is_image] = rows
    if "image_grid_thw" in pixels:
        batch = torch.tensor(ids[None]), torch.tensor(is_image[None]).int()
        rope_positions = model.get_rope_index(*batch, pixels["image_grid_thw"])[0][:, 0].T.numpy()
    last_visible = positions.copy()
    for place in np.flatnonzero(is_image[:-1] & is_image[1:] & (name == "gemma3"))[::-1]:
        last_visible[place] = last_visible[place + 1]
    fields = is_image, features, rope_positions, last_visible, oracle.distributions(seen, following)
    return Tokens(ids, first_slot + positions, *fields)


def feed_of(runner, *parts):
    """A step of (tokens, start, end). A slot's recurrent state has the slot's number."""

    def joined(field):
        return np.concatenate([getattr(x, field)[start:end] for x, start, end in parts])

    feed = Feed.of([Segment(x.slots[:end], start) for x, start, end in parts], joined("ids"))
    sources = np.array([x.slots[start - 1] if start else NO_STATE for x, start, _ in parts])
    feed = replace(feed, states=StateMoves(sources, feed.slots))
    if (is_image := joined("is_image")).any():
        rows = [x.features[start:end][x.is_image[start:end]] for x, start, end in parts]
        values = torch.cat([x for x in rows if len(x)]).to(runner.backend.device)
        feed = replace(feed, features=Features(np.flatnonzero(is_image), values))
    for field in ("rope_positions", "last_visible"):
        if (feed.positions != joined(field).T).any():
            feed = replace(feed, **{field: joined(field).T})
    return feed


@torch.inference_mode()
def logits_after(runner, steps, *sequences):
    """Runs the steps, and returns each sequence's logits."""
    for parts in steps:
        assert runner.forward(feed_of(runner, *parts))
    device = runner.backend.device
    return [runner.logits(torch.tensor(x.slots, device=device)).cpu() for x in sequences]


def error_of(logits, tokens):
    return np.abs(logits.double().log_softmax(-1).numpy() - tokens.expected).max()
