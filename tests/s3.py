"""moto's S3 on the loopback address, which a test can make fail, hang or change."""

import contextlib
import logging
import os
import threading
import uuid

import pytest

SECRET = "not-a-real-secret"
_ERROR = "<Error><Code>{}</Code><Message>about {}</Message></Error>"


class S3:
    """One bucket. `before` is given each request of the product's, and may return an error."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        self.bucket = f"bucket-{uuid.uuid4().hex[:8]}"
        self.url = f"s3://{self.bucket}"
        self.before = lambda request: None
        self.downloads = []
        self._moto = create_backend_app("s3")
        self.server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self.server.port}"

    def start(self):
        import boto3
        import botocore.config

        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        config = botocore.config.Config(user_agent="the test")
        self._client = boto3.Session().client("s3", endpoint_url=self.endpoint, config=config)
        self._client.create_bucket(Bucket=self.bucket)

    def put(self, key, data):
        self._client.put_object(Bucket=self.bucket, Key=key, Body=data)

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())
        return f"{self.url}/{prefix}"

    def delete(self, prefix):
        for each in self._client.list_objects_v2(Bucket=self.bucket, Prefix=prefix)["Contents"]:
            self._client.delete_object(Bucket=self.bucket, Key=each["Key"])

    @contextlib.contextmanager
    def intercepting(self, before):
        usual, self.before = self.before, before
        try:
            yield
        finally:
            self.before = usual

    def failing(self, status, code, about=""):
        """In the block, requests whose URL holds `about` get this error."""
        return self.intercepting(lambda request: (status, code) if about in request else None)

    @contextlib.contextmanager
    def hanging(self, about=""):
        """In the block, requests whose URL holds `about` get no answer. Yields a list of them."""
        release, waiting = threading.Event(), []

        def hang(request):
            if about in request:
                waiting.append(request)
                release.wait(60)

        with self.intercepting(hang), contextlib.ExitStack() as cleanup:
            cleanup.callback(release.set)
            yield waiting

    def _answer(self, environ, start_response):
        if not environ["HTTP_USER_AGENT"].startswith("the test"):
            path, query = environ["PATH_INFO"], environ["QUERY_STRING"]
            if error := self.before(f"{path}?{query}"):
                status, code = error
                start_response(f"{status} Error", [("Content-Type", "application/xml")])
                has_body = environ["REQUEST_METHOD"] != "HEAD"
                return [_ERROR.format(code, path).encode()] if has_body else []
            if environ["REQUEST_METHOD"] == "GET" and not query:
                self.downloads.append(path.removeprefix(f"/{self.bucket}/"))
        return self._moto(environ, start_response)


@contextlib.contextmanager
def local_s3():
    """The mock, and an environment in which clients, a child's too, can reach nothing else."""
    s3fs = pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        settings = {
            "ACCESS_KEY_ID": "test",
            "SECRET_ACCESS_KEY": SECRET,
            "DEFAULT_REGION": "us-east-1",
            "EC2_METADATA_DISABLED": "true",
            "CONFIG_FILE": os.devnull,
            "SHARED_CREDENTIALS_FILE": os.devnull,
            "MAX_ATTEMPTS": "1",
        }
        for name, value in settings.items():
            patch.setenv(f"AWS_{name}", value)
        s3 = S3()
        patch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
        patch.setenv("no_proxy", "127.0.0.1")
        s3.start()
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            yield s3
        finally:
            s3fs.S3FileSystem.clear_instance_cache()
            s3.server.shutdown()
            s3.server.server_close()
