from tests.support.local import local_server


def statuses(api):
    return [api.http.get(path).status_code for path in ("/health", "/ready")]


def test_a_draining_server_is_healthy_but_takes_no_work(local, monkeypatch):
    assert statuses(local) == [200, 200]
    monkeypatch.setattr(local.state, "is_draining", True)
    assert statuses(local) == [200, 503]
    assert local.refusal("/v1/completions", 503, prompt="a")["code"] == "shutting_down"


def test_only_a_model_that_keeps_a_replica_needs_one(tiny_folder):
    for fewest, status in ((1, 503), (0, 200)):
        with local_server(tiny_folder, model_settings={"min_replicas": fewest}) as api:
            api.workers.engine.close()
            assert statuses(api) == [200, status]
