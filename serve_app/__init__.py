"""What faces users: the command line, the settings, the Serve graph and the HTTP API."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve import Application

__version__ = "0.2.0"


def build(args: dict[str, Any]) -> "Application":
    """Serve's application builder: `args` are the fields of `serve_app.settings.Settings`."""
    # Ray reads its environment when it is imported, so importing this package must not import it.
    from serve_app.cluster.graph import build_graph
    from serve_app.settings import Settings, migrated

    return build_graph(Settings.model_validate(migrated(args)))
