"""Why an adapter's files cannot be read. The server picks its status by the class."""


class UnreadableError(Exception):
    """The reason why an adapter's files cannot be read."""


class NoSuchAdapterError(UnreadableError):
    """There is nothing at a path."""


class FetchError(UnreadableError):
    """The files could not be fetched, which says nothing against them: they may serve later."""


class SourceUnavailableError(FetchError):
    """The place that holds them is down, is slow or limits our rate."""


class AccessDeniedError(FetchError):
    """The object store refuses our credentials, or we have none."""


class ChangedError(FetchError):
    """They were replaced while they were being fetched."""

    def __init__(self, url: str) -> None:
        super().__init__(f"{url} changed while it was being read: try again")
