"""Save a chat model with almost no arithmetic. Served, it stands in for a fast GPU: what remains is
the cost of scheduling, messages and JSON."""

from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import Any

from loadtest import flags, text

FLAGS = ("--threads=1", "--cache-slots=400000", "--step-tokens=8192")
VOCABULARY = 512
_TEMPLATE = (
    "{# Its replies are searched for <think> and <tool_call>. #}"
    "{% for message in messages %}{{ message.role }}: {{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def save(folder: Path, width: int = 16, layers: int = 1, hybrid: bool = False) -> None:
    import tokenizers
    import torch
    import transformers

    library: Any = transformers
    trained = tokenizers.ByteLevelBPETokenizer()
    corpus = [text.solved_examples(Random(0), 200)]
    trained.train_from_iterator(corpus, VOCABULARY, special_tokens=["<end>"], show_progress=False)
    library.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(trained.to_str()),
        eos_token="<end>",
        chat_template=_TEMPLATE,
    ).save_pretrained(folder)
    heads = max(1, width // 64)
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "max_position_embeddings": 8192,
        "initializer_range": width**-0.5,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    if hybrid:
        for part in ("key", "value"):
            sizes |= {f"linear_num_{part}_heads": heads, f"linear_{part}_head_dim": width // heads}
        config = library.Qwen3_5TextConfig(**sizes, head_dim=width // heads)
    else:  # without a window, attention would grow with the context
        config = library.MistralConfig(**sizes, sliding_window=32)
    torch.manual_seed(0)
    library.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = flags.create_parser("instant_model", __doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--width", type=int, default=16, help="a multiple of 16 (16)")
    parser.add_argument("--layers", type=int, default=1)
    parser.add_argument("--hybrid", action="store_true", help="as Qwen3.5: 3 of 4 layers recurrent")
    options = parser.parse_args(arguments)
    save(options.folder, options.width, options.layers, options.hybrid)


if __name__ == "__main__":
    main()
