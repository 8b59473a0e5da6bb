"""TRL's and Cohere's own clients against the real server."""

import numpy as np
import pytest
from scipy.special import expit

from tests.support.http import Api
from tests.support.models import SMOL
from tests.support.oracle import assert_close, distributions, hf_tokenizer, token_logprobs
from tests.support.rollouts import masks_of, sampled_from

pytestmark = pytest.mark.usefixtures("loopback_only")

DOCUMENTS = ["It will rain.", "Owls hunt mice at night.", "Tea is served."]


def test_trl_gets_tempered_values(server, monkeypatch):
    from trl.generation import vllm_client

    # It insists on vLLM's package, which only its weight updates use.
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    client = vllm_client.VLLMClient(server.url)
    client.model = SMOL  # it takes the server's first
    texts = ["The capital of France is Paris", "The capital of France is a large and old city"]
    sequences = hf_tokenizer(SMOL)(texts).input_ids
    taught = client.get_sequence_logprobs(sequences, [5, 5], temperature=2, chunk_size=1)
    assert_close(taught["actual_logprobs"][0], [[-3.1765]])
    for place, ids in enumerate(sequences):
        rows = distributions(SMOL, ids, temperature=2)[4:-1]
        assert_close(taught["logprobs"][place], -np.sort(-rows)[:, :100])
        named = np.array(taught["logprob_token_ids"][place])
        assert_close(taught["logprobs"][place], np.take_along_axis(rows, named, 1))
        assert_close(taught["actual_logprobs"][place], rows[range(len(rows)), ids[5:]][:, None])


def test_trl_s_asynchronous_client_syncs_an_adapter_and_samples_from_it(
    server, adapter, monkeypatch
):
    from accelerate import PartialState
    from trl.generation import async_vllm_client, vllm_client

    PartialState(cpu=True)  # for its logger
    client = async_vllm_client.AsyncVLLMClient(server.url)
    client.wait_for_server_ready()
    facts = client.get_server_info()
    assert (facts["lora_config"]["max_loras"], facts["weight_transfer_config"]) == (64, None)
    assert facts["parallel_config"]["data_parallel_size"] == client.get_world_size() == 1
    assert (client.get_dtype(), client.get_max_model_len()) == ("torch.float32", 1024)
    monkeypatch.setattr(vllm_client, "is_vllm_available", lambda: True)
    sampler = vllm_client.VLLMClient(server.url)
    with pytest.raises(RuntimeError, match="no weight-transfer engine"):
        sampler.init_communicator()
    sampler.model, prompts = "policy-v1", [[1, 300, 301], [1, 302]]
    client.pause()
    try:
        client.load_lora_adapter(sampler.model, str(adapter[0]))
    finally:
        client.resume()
    try:
        sampler.reset_prefix_cache()
        reply = sampler.generate(prompts, n=2, max_tokens=5, generation_kwargs={"seed": 1})
    finally:
        client.unload_lora_adapter(sampler.model)
    assert reply["prompt_ids"] == prompts
    for place, (ids, values) in enumerate(
        zip(reply["completion_ids"], reply["logprobs"], strict=True)
    ):
        expected = token_logprobs(adapter[1], prompts[place // 2] + ids)[-len(ids) :]
        assert_close(np.ravel(values), expected)


def test_masks_and_the_sampler_s_logprobs_come_from_a_replica(server, adapter):
    prompt, cut = [1, 300, 301], {"temperature": 0.7, "top_k": 30, "top_p": 0.8}
    reply = Api(server.url, "tuned").post(
        "/inference/v1/generate",
        token_ids=prompt,
        sampling_params=cut | {"n": 2, "max_tokens": 4, "seed": 5, "logprobs": 0},
        logprobs_mode="processed_logprobs",
        return_sampling_mask=True,
    )
    assert len(reply["choices"]) == 2
    for choice in reply["choices"]:
        rows = sampled_from(adapter[1], prompt, ids := choice["token_ids"], **cut)
        assert choice["sampling_mask"] == masks_of(rows)
        values = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert_close(values, rows[range(len(ids)), ids])
        assert choice["weight_versions"][-1]["end"] == len(ids)


def relevance(query, document):
    system = (
        "Judge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".'
    )
    user = (
        "<Instruct>: Given a web search query, retrieve relevant passages that answer the query\n"
        f"<Query>: {query}\n<Document>: {document}"
    )
    tokenizer = hf_tokenizer(SMOL)
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    no, yes = distributions(SMOL, ids)[-1][tokenizer.convert_tokens_to_ids(["no", "yes"])]
    return expit(yes - no)


@pytest.mark.parametrize("version", ["Client", "ClientV2"])
def test_cohere_reranks(server, version):
    import cohere

    client = getattr(cohere, version)("unused", base_url=server.url)
    reply = client.rerank(model=SMOL, query="owls", documents=DOCUMENTS, top_n=2)
    expected = np.array([relevance("owls", document) for document in DOCUMENTS])
    best = np.argsort(-expected)[:2]
    assert [result.index for result in reply.results] == best.tolist()
    assert_close([result.relevance_score for result in reply.results], expected[best])
    with pytest.raises(cohere.BadRequestError, match="documents"):
        client.rerank(model=SMOL, query="owls", documents=["tea " * 3000])
