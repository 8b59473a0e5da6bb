"""The real models that tests use, and tiny random ones with tokenizers made on the spot."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-70m"

CORPUS = [
    "The wren sings at dawn and the owl hunts at night. Is the kettle on? yes, yes it is.",
    "Snow is white and coal is black. I planted a pea, a pear and a pear tree. eyes dyes ayes",
    "Thé au café. user assistant system 1. Wren 2. Robin Answer: Yes No",
]
# Like Llama 2's: it writes BOS itself, and trims each message.
TRIMMING_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content | trim }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def sentencepiece_tokenizer():
    """Space markers, a dummy prefix, byte fallback, and a BOS in front of every text."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS, BpeTrainer(vocab_size=200, show_progress=False))
    learned = json.loads(trained.to_str())["model"]
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    names += [] if "yes" in names else ["yes"]
    merges = [tuple(pair) for pair in learned["merges"]]
    vocab = {name: token for token, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=TRIMMING_TEMPLATE,
    )


def tiny_model(kind="llama", seed=0, **overrides):
    """Weights are large enough for context and position to matter to every logit."""
    sizes = {
        "vocab_size": 512,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "initializer_range": 0.3,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": None,
    }
    if kind == "llama":
        sizes["num_key_value_heads"] = 2
    torch.manual_seed(seed)
    config = AutoConfig.for_model(kind, **sizes | overrides)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # as it is drawn, a recurrent state would fade within a token
            weight.data.fill_(-3)
        elif name.endswith("sinks"):
            weight.data.normal_(1, 2)
    return model


def save_tiny_model(folder, kind="llama", **overrides):
    """A servable folder. The model has more logits than the tokenizer has tokens."""
    tiny_model(kind, **overrides).save_pretrained(folder)
    sentencepiece_tokenizer().save_pretrained(folder)
    return str(folder)
