"""Tiny random checkpoints of each family that takes images, and eager transformers as their oracle.

They have the published checkpoints' files, and their templates write an image as those do.
"""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import PIL.Image
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.trainers import BpeTrainer
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

from logprobe_workers.messages.images import Image, PlacedImage
from tests.support.families import DELTA
from tests.support.models import CORPUS, sentencepiece_tokenizer

_TEXT = {"vocab_size": 515, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 48}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 16}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_PATCHES = {"patch_size": 4, "temporal_patch_size": 2, "merge_size": 2}
_QWEN3_PIXELS = _HALVES | _PATCHES | {"size": {"shortest_edge": 256, "longest_edge": 1536}}


def _parts(image, text="part.text", string="message.content"):
    return (
        "{% if message.content is string %}{{ " + string + " }}{% else %}"
        "{% for part in message.content %}{% if part.type == 'image' %}" + image + "{% elif "
        "part.type == 'text' %}{{ " + text + " }}{% endif %}{% endfor %}{% endif %}"
    )


_SMOL_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}{{ ':' if "
    "message.content is not string and message.content[0].type == 'image' else ': ' }}"
    + _parts("<image>")
    + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
_QWEN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    + _parts("<|vision_start|><|image_pad|><|vision_end|>")
    + "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<start_of_turn>"
    "{{ 'model' if message.role == 'assistant' else message.role }}\n"
    + _parts("<start_of_image>", "part.text | trim", "message.content | trim")
    + "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)
_SMOL_TOKENS = ["<|im_start|>", "<global-img>", "<fake_token_around_image>", "<image>"]
_SMOL_TOKENS += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_QWEN_IDS = {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
_QWEN_IDS |= {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"}
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
_GEMMA_TOKENS |= {"image_token": "<image_soft_token>"}


def _byte_level_tokenizer(template, end, special):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_special_tokens([end, *special])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=end, pad_token=end, chat_template=template
    )


def _smol_tokenizer():
    return _byte_level_tokenizer(_SMOL_TEMPLATE, "<end_of_utterance>", _SMOL_TOKENS)


def _qwen_tokenizer():
    special = ["<|endoftext|>", "<|im_start|>", *_QWEN_IDS.values()]
    return _byte_level_tokenizer(_QWEN_TEMPLATE, "<|im_end|>", special)


def _gemma_tokenizer():
    tokenizer = sentencepiece_tokenizer().backend_tokenizer
    tokenizer.normalizer = normalizers.Replace(" ", "▁")  # with no dummy prefix
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<start_of_turn>", "<end_of_turn>", *_GEMMA_TOKENS.values()])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="<end_of_turn>",
        unk_token="<unk>",
        extra_special_tokens=_GEMMA_TOKENS,
        chat_template=_GEMMA_TEMPLATE,
    )


def _three_axes(section, **more):
    # A low base makes every frequency, and so every axis, matter within a few positions.
    rope = {"rope_type": "default", "rope_theta": 30.0, "mrope_section": section}
    return {"rope_parameters": rope | more}


@dataclass(frozen=True)
class _Family:
    kind: str
    text: dict
    config: dict  # besides the text model's
    tokenizer: object
    ids: dict  # the config's names for special tokens
    processor: str
    image_processor: str
    pixels: dict  # preprocessor_config.json
    lengths: dict | None = None  # processor_config.json


def _qwen(kind, text, tower, processor="Qwen3VLProcessor", pixels=_QWEN3_PIXELS):
    config, images = {"vision_config": tower}, "Qwen2VLImageProcessor"
    return _Family(kind, text, config, _qwen_tokenizer, _QWEN_IDS, processor, images, pixels)


SEEING = {
    # Up to 2 x 2 tiles and the whole picture, of 4 tokens each, with other tokens between them.
    "smolvlm": _Family(
        "idefics3",
        {"model_type": "llama"},
        {"vision_config": _SIGLIP | {"image_size": 16}, "scale_factor": 2},
        _smol_tokenizer,
        {"image_token_id": "<image>"},
        *("Idefics3Processor", "Idefics3ImageProcessor"),
        _HALVES | {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        {"image_seq_len": 4},
    ),
    # The Qwens have a token for each 8 x 8 pixels, and from 4 to 24 of them.
    "qwen2_5_vl": _qwen(
        "qwen2_5_vl",
        _three_axes([2, 2, 2]),
        _QWEN_TOWER | {"window_size": 16, "fullatt_block_indexes": [1]},
        "Qwen2_5_VLProcessor",
        _PATCHES | {"min_pixels": 256, "max_pixels": 1536},
    ),
    "qwen3_vl": _qwen(
        "qwen3_vl",
        {"head_dim": 16, "num_hidden_layers": 3} | _three_axes([3, 3, 2], mrope_interleaved=True),
        _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_5": _qwen(
        "qwen3_5",
        DELTA | _three_axes([2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.5),
        _QWEN3_TOWER,
    ),
    # An image has 9 tokens, which is more than the sliding window. The last layer's mask changes
    # only the image's own rows, so each kind of layer also comes earlier.
    "gemma3": _Family(
        "gemma3",
        {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 6, "num_hidden_layers": 3}
        | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
        {
            "vision_config": _SIGLIP | {"image_size": 24, "vision_use_head": False},
            "mm_tokens_per_image": 9,
        },
        _gemma_tokenizer,
        {f"{name}_index": token for name, token in _GEMMA_TOKENS.items()},
        *("Gemma3Processor", "Gemma3ImageProcessor"),
        _HALVES | {"size": {"height": 24, "width": 24}, "image_seq_length": 9},
        {"image_seq_length": 9},
    ),
}


def save_seeing_model(folder, name, **text_settings):
    """Writes a servable folder, with bfloat16 weights."""
    family, folder = SEEING[name], Path(folder)
    tokenizer = family.tokenizer()
    ids = {key: tokenizer.convert_tokens_to_ids(token) for key, token in family.ids.items()}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    text = _TEXT | ends | family.text | text_settings
    config = AutoConfig.for_model(family.kind, text_config=text, **family.config, **ids)
    _random_model(config).bfloat16().save_pretrained(folder)
    has_jinja_file = name == "qwen3_5"  # the others were published before there were such files
    tokenizer.save_pretrained(folder, save_jinja_files=has_jinja_file)
    named = {"processor_class": family.processor}
    files = {} if has_jinja_file else {"chat_template": {"chat_template": tokenizer.chat_template}}
    files["preprocessor_config"] = family.pixels | named
    files["preprocessor_config"]["image_processor_type"] = family.image_processor
    if family.lengths is not None:
        files["processor_config"] = family.lengths | named
    for stem, contents in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(contents))
    return str(folder)


def _random_model(config):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(config)
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):  # or a recurrent state would fade within a token
                weight.data.fill_(-3)
            elif weight.ndim == 1:
                weight.data += 0.1 * torch.randn(weight.shape)
            else:
                weight.data.normal_(0, 1.5 * weight[0].numel() ** -0.5)
    return model


@cache
def _scratch():
    return TemporaryDirectory(prefix="seeing-")


@cache
def seeing_folder(name):
    """The family's folder, written once in a process. Copy it before changing it."""
    return save_seeing_model(Path(_scratch().name) / name, name)


def picture(seed, width=32, height=24):
    """Random colours. The default size is 12 tokens for the Qwens, and 5 tiles for SmolVLM."""
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return PIL.Image.fromarray(pixels)


@dataclass(frozen=True)
class Seen:
    """A prompt with images, as the checkpoint's own processor makes it."""

    ids: np.ndarray
    images: tuple[PlacedImage, ...]
    inputs: dict  # of the model, with a batch of one


class Oracle:
    """A folder's untouched eager float32 model, and its own processor."""

    def __init__(self, folder, name):
        family, tokenizer = SEEING[name], AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        ).eval()

        class WithoutVideos(getattr(transformers, family.processor)):  # they need torchvision
            @classmethod
            def get_attributes(cls):
                return ["image_processor", "tokenizer"]

        images = getattr(transformers, f"{family.image_processor}Pil").from_pretrained(folder)
        self.processor = WithoutVideos(
            images, tokenizer, chat_template=tokenizer.chat_template, **family.lengths or {}
        )

    def ask(self, *parts):
        """The prompt for one message of texts and PIL images."""
        content = [
            {"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x}
            for x in parts
        ]
        return self.prompt([{"role": "user", "content": content}])

    def prompt(self, messages, add_generation_prompt=True):
        """`messages` are in transformers' form, with parts {"type": "image", "image": ...}."""
        inputs = self.processor.apply_chat_template(
            messages,
            add_generation_prompt=add_generation_prompt,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        )
        ids, images = inputs["input_ids"][0].numpy(), []
        left = np.flatnonzero(ids == self.model.config.image_token_id)
        parts = (x for message in messages for x in message["content"] if isinstance(x, dict))
        for part in (x for x in parts if x["type"] == "image"):
            image, count = self._alone(part["image"])
            images.append(PlacedImage(image, left[:count]))
            left = left[count:]
        return Seen(ids, tuple(images), dict(inputs))

    @torch.inference_mode()
    def distributions(self, seen, following=()):
        """Row i is the log-distribution after token i of the prompt and the ids that follow it."""
        inputs, more = dict(seen.inputs), torch.tensor([list(map(int, following))], dtype=int)
        # transformers would take a placeholder among them for a part of an image.
        assert self.model.config.image_token_id not in more
        tails = {"input_ids": more, "attention_mask": torch.ones_like(more)}
        tails |= dict.fromkeys(["token_type_ids", "mm_token_type_ids"], 0 * more)
        inputs |= {key: torch.cat([inputs[key], tails[key]], 1) for key in tails.keys() & inputs}
        return self.model(**inputs, use_cache=False).logits[0].double().log_softmax(-1).numpy()

    def _alone(self, image):
        """The image's own inputs, and its number of placeholders."""
        inputs = self.processor(images=[image], text=self.processor.image_token)
        arrays = {k: np.asarray(x) for k, x in inputs.items() if k.startswith(("pixel", "image"))}
        digest = hashlib.sha256(b"".join(x.tobytes() for x in arrays.values())).hexdigest()
        count = inputs["input_ids"][0].count(self.model.config.image_token_id)
        return Image(digest, arrays), count


@cache
def seeing_oracle(name):
    return Oracle(seeing_folder(name), name)
