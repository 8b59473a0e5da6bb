"""What other servers' clients ask before they begin."""

from huggingface_hub import InferenceClient

HELLO = [{"role": "user", "content": "The wren"}]


def test_llamacpp_s_props_give_the_window_and_the_defaults_that_apply(local):
    props = local.http.get("/props").json()
    settings = props["default_generation_settings"]
    assert (settings["n_ctx"], props["total_slots"], props["eos_token"]) == (256, 256, "</s>")
    fields = {"prompt": "The", "n_predict": 9, "seed": 1}
    by_default = local.post("/completion", **fields)["content"]
    assert local.post("/completion", **settings["params"] | fields)["content"] == by_default
    assert local.http.get("/props?model=other").json()["error"]["type"] == "not_found_error"


def test_an_applied_template_is_the_chat_s_prompt(local):
    prompt = local.post("/apply-template", messages=HELLO)["prompt"]
    assert prompt == "<s>user: The wren</s>assistant:"
    chat = local.post("/v1/chat/completions", messages=HELLO, max_tokens=1, return_token_ids=True)
    assert local.post("/tokenize", content=prompt)["tokens"] == chat["prompt_token_ids"]


def test_tgi_s_info_through_its_client(local, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    info = InferenceClient(local.url, provider="hf-inference", token="unused").get_endpoint_info()
    assert (info["model_id"], info["max_total_tokens"]) == (local.model, 256)
    assert info["max_input_tokens"] == 255
