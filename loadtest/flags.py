"""What the tools' command lines have in common."""

import argparse
import ipaddress
from urllib.parse import urlsplit


def create_parser(tool: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"python -m loadtest.{tool}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def loopback_url(url: str) -> str:
    parts = urlsplit(url)
    try:
        is_local = (
            parts.hostname == "localhost" or ipaddress.ip_address(parts.hostname or "").is_loopback
        )
    except ValueError:
        is_local = False
    if not is_local or parts.scheme != "http" or "@" in parts.netloc:
        raise argparse.ArgumentTypeError("must be on this machine, like http://127.0.0.1:8000")
    return url.rstrip("/")
