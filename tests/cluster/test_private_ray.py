"""Ray's private names: each still exists, and one module alone uses them."""

import ast
import re

import pytest

from tests.support.server import ROOT

HOME = ROOT / "serve_app/cluster/private_ray.py"
SOURCES = [
    path for top in ("serve_app", "workers", "loadtest") for path in (ROOT / top).rglob("*.py")
]
# What must hold of Ray, by the name that depends on it.
FACTS = {
    "_private": "Node.start_api_server and Node.start_monitor and services.start_ray_process "
    "and private_ray.has_token_authentication() in (True, False) "
    "and issubclass(private_ray.default_router(), RequestRouter)",
    "_common": "private_ray.temporary_root().name == 'ray'",
    "_runtime_env_has_working_dir": "JobConfig()._runtime_env_has_working_dir() is False",
    "_deployment_config": "serve.deployment(set_by)._deployment_config.to_proto_bytes",
    "node:__internal_head__": "private_ray.HEAD_NODE_RESOURCE == HEAD_NODE_RESOURCE_NAME",
    "_get_global_client": "context._get_global_client and ServeControllerClient.http_config",
    "_by_reference": "'_by_reference' in signature(handle.DeploymentHandle.options).parameters",
    "_init": "handle.DeploymentHandle._init",
    "_run_router_in_separate_loop": "InitHandleOptions(_run_router_in_separate_loop=True)",
    "_fetch_replica_results_async": "handle.DeploymentBroadcastResponse"
    "._fetch_replica_results_async and ReplicaResult.get_async",
    "_replica_result_future": "'_replica_result_future' in set_by(handle.DeploymentResponse)",
    "_event_loop": "RequestRouter._event_loop",
    "_channel": "'_channel' in set_by(RunningReplica)",
    "_internal_kv_get": "signature(internal_kv._internal_kv_get).bind('', namespace='')",
    "_internal_kv_del": "signature(internal_kv._internal_kv_del).bind('', namespace='')",
    "_internal_kv_list": "signature(internal_kv._internal_kv_list).bind('', namespace='')",
    "_internal_kv_put": "signature(internal_kv._internal_kv_put)"
    ".bind('', '', overwrite=False, namespace='')",
}
IMPORTS = """
from inspect import signature
from serve_app.cluster import private_ray

from ray import serve
from ray._private import services
from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._private.node import Node
from ray.experimental import internal_kv
from ray.job_config import JobConfig
from ray.serve import context, handle
from ray.serve._private.client import ServeControllerClient
from ray.serve._private.handle_options import InitHandleOptions
from ray.serve.request_router import ReplicaResult, RequestRouter, RunningReplica

def set_by(kind):
    return [name for base in kind.__mro__[:-1] if "__init__" in vars(base)
            for name in base.__init__.__code__.co_names]
"""


def is_private(name):
    return name.startswith("_") and bool(name.strip("_")) and not name.endswith("__")


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.Name(name, ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def foreign_names(tree, ours):
    """The private names that a module uses and the project does not define."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name("os")):
                pass  # `os._exit` is documented
            case ast.Attribute(attr=name) | ast.keyword(str(name)) | ast.Constant(str(name)):
                names.add(name)
            case ast.alias(name) | ast.ImportFrom(str(name)):
                names.update(name.split("."))
    return {name for name in names - ours if is_private(name) or "__internal_" in name}


def test_each_private_name_is_still_in_ray():
    tree = ast.parse(HOME.read_text())
    assert foreign_names(tree, set(defined_in(tree))) == set(FACTS)
    exec(IMPORTS, names := {})
    for fact in FACTS.values():
        assert eval(fact, names), fact


def test_no_other_module_uses_one():
    trees = {path: ast.parse(path.read_text()) for path in SOURCES if path != HOME}
    ours = {name for tree in trees.values() for name in defined_in(tree)} - set(FACTS)
    # import-linter keeps Ray out of the other folders.
    near_ray = [path for path in trees if path.parent.name in ("cluster", "deployments")]
    near_ray += [
        path
        for path in trees
        if path.parent.name == "loadtest" and re.search(r"\b(import|from) ray\b", path.read_text())
    ]
    found = {path.name: foreign_names(trees[path], ours) for path in near_ray}
    assert len(found) > 10
    assert {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "line",
    [
        "import ray._private.worker",
        "from ray.serve._private.common import ReplicaID",
        "from ray.serve.context import _get_global_client",
        "handle._router.shutdown()",
        "self._event_loop.stop()",
        "handle.options(_by_reference=False)",
        "handle.options(**{'_by_reference': False})",
        "resources = {'node:__internal_head__': 1}",
    ],
)
def test_every_kind_of_use_is_seen(line):
    assert len(foreign_names(ast.parse(line), set())) == 1
