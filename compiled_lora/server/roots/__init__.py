"""The two kinds of --lora-root: a folder on this machine, and a URL."""

from ...api.adapter_url import is_remote, local_path
from .base import AdapterRoot
from .folder import FolderRoot
from .remote import RemoteRoot


def open_root(given: str) -> AdapterRoot:
    """The root that --lora-root names. Nothing is read yet."""
    return RemoteRoot(given) if is_remote(given) else FolderRoot(local_path(given))
