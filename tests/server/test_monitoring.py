"""A real server's log and metrics, and the dashboard that reads them."""

import json
import re
import time
from collections import defaultdict
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import compiled_lora
from compiled_lora.server.monitoring.exposition import merge_pages, with_replica
from tests.server.conftest import KEY, serving, wait_for
from tests.utils.test_logs import STAMP

ROOT = Path(__file__).parents[2]
RELEASED_BOUNDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
ODD = 'say "\\n", b'


@pytest.fixture(scope="module")
def server(tiny, text_model):
    """It has labels for two adapters, and has answered for the base, `a`, ODD, `c` and a mix."""
    paths = [str(lora.lora_path) for lora in tiny().loras[:2]]
    flags = ["--metrics-prefix", "vllm:", "--max-adapter-labels", 2, "--log-stats-interval", 0.1]
    flags += ["--lora-modules", f"a={paths[0]}", f"{ODD}={paths[1]}", f"c={paths[1]}"]
    with serving(text_model, *flags, "--allow-runtime-lora-updating") as server:
        mix = {"adapters": [{"name": "c"}]}
        for model, more in [("base", {}), ("a", {"n": 2}), (ODD, {}), ("c", {}), ("a", mix)]:
            body = {"prompt": "a secret", "max_tokens": 3, "ignore_eos": True, **more}
            assert server.post("completions", model=model, **body).status_code == 200
        assert server.post("completions", model="made up", prompt="a secret").status_code == 404
        server.samples = scrape(server)
        yield server


def scrape(server):
    samples = defaultdict(list)
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        for sample in family.samples:
            samples[sample.name.removeprefix("vllm:")].append(sample)
    return dict(samples)


def by_adapter(server, name):
    return {sample.labels["lora_name"]: sample.value for sample in server.samples[name]}


def logged(server, pattern):
    wait_for(lambda: re.search(pattern, "".join(server.log)))


def test_the_summary_and_the_throughput_are_logged(server):
    logged(server, f"INFO compiled-lora {compiled_lora.__version__} serves '.*' as 'base'")
    logged(server, "INFO device: cpu; ranks: 1; type: float32")
    logged(server, r"weights [\d.]+ GiB; adapter pool [\d.]+ GiB; KV cache [\d,]+ tokens")
    logged(server, "INFO adapters: 'a', 'say .*', 'c'\n")
    logged(server, r"INFO throughput: [\d.]+ prompt and [1-9][\d.]* generated tokens/s")


def test_an_idle_server_logs_nothing(server):
    time.sleep(0.5)
    before = len(server.log)
    time.sleep(0.5)
    assert server.log[before:] == []


def test_adapter_events_are_logged(server, llama, tmp_path):
    adapter = {"lora_name": "new", "lora_path": str(llama.loras[0].lora_path)}
    for _ in range(2):
        server.post("load_lora_adapter", load_inplace=True, **adapter)
    server.post("unload_lora_adapter", lora_name="new")
    server.post("load_lora_adapter", lora_name="new", lora_path=str(tmp_path))
    logged(server, "WARNING refused the adapter 'new': ")
    events = re.findall(r"(\w+) the adapter 'new'", "".join(server.log))
    assert events == ["loaded", "reloaded", "unloaded", "refused"]


def test_every_line_is_stamped_and_none_has_a_prompt_or_a_key(server):
    request_id = server.http.get("/v1/models").headers["x-request-id"]
    logged(server, rf"INFO 127.0.0.1 GET '/v1/models' 200 \d+ ms id={request_id}")
    assert [line for line in server.log if not re.match(f"{STAMP} [A-Z]+ |    ", line)] == []
    assert [line for line in server.log if "secret" in line or KEY in line] == []


def test_a_route_gives_its_line_and_its_error_the_model(server):
    logged(server, r"'/v1/completions' 200 .* model='a' prompt_tokens=\d+ output_tokens=6\n")
    assert server.post("completions", model="a", prompt="a", temperature=-1).status_code == 400
    errors = [s for s in scrape(server)["lora_request_errors_total"] if s.labels["status"] == "400"]
    assert {s.labels["lora_name"]: s.value for s in errors}["a"] == 1


def test_replicas_pages_are_merged_under_one_heading_for_each_metric(server):
    def families(page):
        return {each.name: each.samples for each in text_string_to_metric_families(page.decode())}

    page = server.http.get("/metrics").content
    merged = merge_pages(with_replica(page, replica) for replica in "xy")
    assert merged.count(b"# TYPE") == page.count(b"# TYPE")
    assert families(merged) == {
        name: [s._replace(labels=s.labels | {"replica": r}) for r in "xy" for s in samples]
        for name, samples in families(page).items()
    }


def test_counts_go_by_adapter_up_to_the_cap(server):
    assert by_adapter(server, "lora_request_success_total") == {"": 1, "a": 3, ODD: 1, "(other)": 2}
    tokens = by_adapter(server, "lora_generation_tokens_total")
    assert tokens == {"": 3, "a": 9, ODD: 3, "(other)": 6}
    (total,) = server.samples["generation_tokens_total"]
    assert total.value == 18  # the mix counts once here
    for name in ("request_queue_time", "time_to_first_token", "e2e_request_latency"):
        counts = by_adapter(server, f"lora_{name}_seconds_count")
        assert counts == {"": 1, "a": 2, ODD: 1, "(other)": 2}
    assert by_adapter(server, "lora_inter_token_latency_seconds_count")[ODD] == 2
    assert by_adapter(server, "lora_request_errors_total") == {"(other)": 1}
    on_host = [s for s in server.samples["lora_resident"] if s.labels["tier"] == "host"]
    assert {s.labels["lora_name"]: s.value for s in on_host} == {"a": 1, ODD: 1, "(other)": 1}


def test_the_released_histograms_keep_their_labels_and_bounds(server):
    for name in ("time_to_first_token", "inter_token_latency", "e2e_request_latency"):
        buckets = server.samples[f"{name}_seconds_bucket"]
        assert {tuple(sorted(sample.labels)) for sample in buckets} == {("le", "model_name")}
        bounds = [sample.labels["le"] for sample in buckets]
        assert {*(str(float(bound)) for bound in RELEASED_BOUNDS), "+Inf"} <= set(bounds)
        assert sum(0.002 <= float(bound) <= 0.02 for bound in bounds) >= 8
        values = [sample.value for sample in buckets]
        assert values == sorted(values)
        assert values[-1] == server.samples[f"{name}_seconds_count"][0].value > 0
        # The sum must be one that these buckets can hold.
        counts = [high - low for low, high in zip([0, *values], values, strict=False)]
        edges = [0, *map(float, bounds[:-1])]
        low = sum(n * edge for n, edge in zip(counts, edges, strict=False))
        high = sum(n * edge for n, edge in zip(counts, edges[1:], strict=False))
        assert low < server.samples[f"{name}_seconds_sum"][0].value <= high


def test_the_gateway_finds_what_it_reads(server):
    long = {"prompt": "hi", "max_tokens": 500, "n": 8, "stream": True}
    mix = {"ignore_eos": True, "adapters": [{"name": ODD}, {"name": "c"}]}
    with server.client.completions.create(model="a", extra_body=mix, **long) as stream:
        next(stream)
        samples = scrape(server)
    (info,) = samples["lora_requests_info"]
    assert info.name == "vllm:lora_requests_info"
    assert info.value == pytest.approx(time.time(), abs=60)
    assert info.labels["running_lora_adapters"] == "a,c"  # ODD has a comma
    assert (info.labels["waiting_lora_adapters"], info.labels["max_lora"]) == ("", "256")
    (cache,) = samples["cache_config_info"]
    num_tokens = int(cache.labels["block_size"]) * int(cache.labels["num_gpu_blocks"])
    logged(server, f"KV cache: {num_tokens} tokens")


def test_the_dashboards_queries_name_real_metrics_and_labels(server):
    board = json.loads((ROOT / "deploy" / "grafana.json").read_text())
    variables = board["templating"]["list"]
    queries = [(each["query"], "") for each in variables if each["type"] == "query"]
    targets = [target for panel in board["panels"] for target in panel.get("targets", ())]
    queries += [(target["expr"], target["legendFormat"]) for target in targets]
    assert len(queries) > 20
    functions = {"sum", "by", "max", "rate", "histogram_quantile", "label_replace", "label_values"}
    for query, legend in queries:
        names = re.findall(r"\$\{prefix\}(\w+)", query)
        assert names, query
        assert set(re.findall(r"\$\{?([a-z]+)", query)) <= {each["name"] for each in variables}
        rest = re.sub(r'\$\{prefix\}\w+|"[^"]*"|\[.*?\]', " ", query)
        labels = {*re.findall(r"[a-z_]\w*", rest), *re.findall(r"{{(\w+)}}", legend)} - functions
        for name in names:
            assert labels <= server.samples[name][0].labels.keys(), query


def test_every_metric_is_documented(server):
    page = (ROOT / "docs" / "monitoring.md").read_text()
    names = re.findall(r"(?m)^# TYPE vllm:(\w+)", server.http.get("/metrics").text)
    assert len(names) > 30
    assert [name for name in names if f"`{name}`" not in page] == []
