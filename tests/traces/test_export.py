import os
import subprocess
import sys
from collections import Counter

import pytest
from structlog.testing import capture_logs

from muster.runtime.traces.export import CYCLES_PER_BACKLOG, SPANS_PER_BATCH
from muster.runtime.traces.record import LONGEST_TEXT
from muster.runtime.traces.settings import read_settings
from muster.runtime.traces.spans import MOST_BIND_SPANS
from muster.runtime.traces.tracer import open_tracer
from tests.support.manifests import pod, slice_of, sliced_node
from tests.support.otlp import grpc_sink, http_sink
from tests.traces.cycles import MS, START, bind, cycle
from tests.traces.traced import Traced


@pytest.fixture(autouse=True)
def setenv(monkeypatch):
    for variable in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(variable)

    def setenv(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return setenv


@pytest.fixture
def sink(request, setenv):
    with getattr(request, "param", http_sink)() as sink:
        setenv(**sink.env)
        yield sink


both_protocols = pytest.mark.parametrize("sink", [http_sink, grpc_sink], indirect=True)


def export(*cycles):
    with open_tracer() as tracer:
        for each in cycles:
            tracer.record(each)
    return tracer


def roots(sink):
    return [span for span in sink.spans if not span.parent_id]


def run_python(program, cwd):
    command = [sys.executable, "-c", program]
    return subprocess.run(command, cwd=cwd, check=True, capture_output=True, text=True, timeout=60)


@both_protocols
def test_a_cycle_becomes_one_trace(sink):
    record = cycle()
    export(record)

    spans = sink.spans
    names = {span.span_id: span.name for span in spans}
    assert len(names) == len(spans)
    assert [
        (names.get(span.parent_id), span.name, span.start_ns - START, span.end_ns - START)
        for span in spans
    ] == [
        (None, "schedule", -5 * MS, 10 * MS),
        ("schedule", "queue wait", -5 * MS, 0),
        ("schedule", "place", 0, 2 * MS),
        ("schedule", "commit", 2 * MS, 3 * MS),
        ("schedule", "bind", 3 * MS, 10 * MS),
        ("bind", "bind pod", 3 * MS, 10 * MS),
        ("bind", "bind pod", 3 * MS, 10 * MS),
    ]
    assert {(span.trace_id, span.error) for span in spans} == {(record.trace_id, None)}
    assert spans[0].resource["service.name"] == "muster"
    assert spans[0].attributes == {
        "muster.gang": "ml/train",
        "muster.members": 2,
        "muster.outcome": "bound",
        "k8s.namespace.name": "ml",
        "muster.plugin.packing.seconds": 0.001,
    }
    assert spans[-1].attributes == {
        "muster.pod": "train-1",
        "muster.node": "gpu-1",
        "k8s.namespace.name": "ml",
        "k8s.pod.name": "train-1",
        "k8s.pod.uid": "uid-1",
        "k8s.node.name": "gpu-1",
    }


@both_protocols
def test_the_choice_of_a_card_becomes_an_event(sink):
    core = Traced(sliced_node("s", 2), *(pod(name, requests=slice_of(8)) for name in "ab"))
    export(core.last("b"))
    [root] = roots(sink)
    event = dict(root.events)["placement"]
    assert event["muster.cards"] == [core.cards("b")] != [event["muster.card.runner_up"]]
    assert event["muster.card.score.packing"] > event["muster.card.runner_up_score.packing"]
    assert event["muster.explanation"].splitlines() == core.lines("b")[2:]


@both_protocols
@pytest.mark.parametrize("compression", ["gzip", "none"])
def test_the_standard_variables_are_honoured(sink, setenv, compression):
    setenv(
        OTEL_EXPORTER_OTLP_HEADERS="x-team=ml%20infra",
        OTEL_EXPORTER_OTLP_COMPRESSION=compression,
        OTEL_SERVICE_NAME="gpu-scheduler",
        OTEL_RESOURCE_ATTRIBUTES="k8s.cluster.name=east",
    )
    export(cycle())
    (root,) = roots(sink)
    assert root.resource["service.name"] == "gpu-scheduler"
    assert root.resource["k8s.cluster.name"] == "east"
    assert sink.headers[0]["x-team"] == "ml infra"


def test_the_variables_for_traces_win_over_the_general_ones(setenv):
    with grpc_sink() as general, http_sink() as specific:
        endpoint = specific.env["OTEL_EXPORTER_OTLP_ENDPOINT"]
        setenv(
            **general.env,
            OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"{endpoint}/v1/traces",
            OTEL_EXPORTER_OTLP_TRACES_PROTOCOL="http/protobuf",
        )
        export(cycle())
    assert (len(roots(general)), len(roots(specific))) == (0, 1)


def test_waiting_is_explained_and_only_a_fault_is_an_error(sink):
    export(
        cycle(outcome="waiting", reason="Unschedulable", message="0/4 nodes"),
        cycle(outcome="error", reason="SchedulerError", message="\udcff" + "x" * 5000),
    )
    spans = {span.attributes["muster.outcome"]: span for span in roots(sink)}
    assert spans["waiting"].error is None
    assert spans["waiting"].attributes["muster.reason"] == "Unschedulable"
    assert spans["waiting"].attributes["muster.message"] == "0/4 nodes"
    assert spans["error"].error == "?" + "x" * (LONGEST_TEXT - 1)


def test_a_huge_gang_keeps_its_failed_and_slowest_binds(sink):
    binds = [bind(index) for index in range(1000)]
    binds[500] = bind(500, took_ms=1, error="pod is gone")
    binds[900] = bind(900, took_ms=800)
    export(cycle(members=1000, binds=tuple(binds)))

    kept = {span.attributes["muster.pod"]: span for span in sink.spans if span.name == "bind pod"}
    assert len(kept) == MOST_BIND_SPANS
    assert kept["train-500"].error == "pod is gone"
    assert "train-900" in kept
    (summary,) = (span for span in sink.spans if span.name == "bind")
    assert summary.attributes == {"muster.binds.total": 1000, "muster.binds.failed": 1}
    assert summary.error == "1 of 1000 binds failed"


def test_behind_a_slow_collector_failures_and_gangs_go_first_and_the_backlog_is_bounded(sink):
    sink.answering.clear()
    with open_tracer() as tracer:
        tracer.record(first := cycle("ml/first"))
        sink.trace(first.trace_id)  # The exporter now waits for its answer.
        tracer.record(cycle("ml/gang"))
        for _ in range(3 * CYCLES_PER_BACKLOG):
            tracer.record(cycle("ml/lone", members=1))
        tracer.record(cycle("ml/broken", members=1, outcome="error"))
        sink.answering.set()

    gangs = [span.attributes["muster.gang"] for span in roots(sink)]
    assert gangs[:4] == ["ml/first", "ml/broken", "ml/gang", "ml/lone"]
    assert gangs.count("ml/lone") <= CYCLES_PER_BACKLOG
    assert len(sink.spans) / len(sink.headers) < SPANS_PER_BATCH + 10
    assert set(Counter(span.trace_id for span in sink.spans).values()) == {4, 6, 7}


def test_a_ratio_sampler_decides_by_trace_id(sink, setenv):
    setenv(OTEL_TRACES_SAMPLER="parentbased_traceidratio", OTEL_TRACES_SAMPLER_ARG="0.5")
    export(cycle(trace_id="1" * 32), cycle(trace_id="e" * 32))
    assert [span.trace_id for span in roots(sink)] == ["1" * 32]


@pytest.mark.parametrize(
    "switch",
    [
        {"OTEL_SDK_DISABLED": "TRUE"},
        {"OTEL_TRACES_EXPORTER": "none"},
        {"OTEL_TRACES_SAMPLER": "always_off"},
    ],
)
def test_export_can_be_switched_off_and_the_history_stays(sink, setenv, switch):
    setenv(**switch)
    tracer = export(record := cycle())
    assert sink.headers == []
    assert tracer.recent(record.gang) == [record]


def test_without_an_endpoint_no_exporter_is_even_imported(pytestconfig):
    program = """
import sys
from tests.traces.cycles import cycle
from muster.runtime.traces.tracer import open_tracer
with open_tracer() as tracer:
    tracer.record(cycle())
print([name for name in sys.modules if name.startswith(("opentelemetry.exporter", "grpc"))])
"""
    assert run_python(program, pytestconfig.rootpath).stdout == "[]\n"


@both_protocols
def test_a_silent_collector_does_not_keep_the_process_alive(sink, setenv, pytestconfig):
    setenv(OTEL_EXPORTER_OTLP_TIMEOUT="3600")
    sink.answering.clear()
    program = """
from tests.traces.cycles import cycle
from muster.runtime.traces.tracer import open_tracer
with open_tracer() as tracer:
    tracer.record(cycle())
"""
    stopped = run_python(program, pytestconfig.rootpath)
    assert "gave up sending the last traces" in stopped.stdout


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://127.0.0.1:port"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION", "zip"),
        ("OTEL_EXPORTER_OTLP_TIMEOUT", "10s"),
        ("OTEL_EXPORTER_OTLP_CERTIFICATE", "no-such-file.pem"),
        ("OTEL_RESOURCE_ATTRIBUTES", "east"),
        ("OTEL_SDK_DISABLED", "0"),
        ("OTEL_TRACES_EXPORTER", "console,otlp"),
        ("OTEL_TRACES_EXPORTER", "zipkin"),
        ("OTEL_TRACES_SAMPLER", "xray"),
        ("OTEL_TRACES_SAMPLER_ARG", "50"),
    ],
)
def test_a_bad_value_is_named_in_a_warning_and_ignored(sink, setenv, variable, value):
    setenv(OTEL_TRACES_SAMPLER="traceidratio")
    setenv(**{variable: value})
    with capture_logs() as logs:
        export(cycle())
    assert [(each["log_level"], each["variable"]) for each in logs] == [("warning", variable)]
    assert len(roots(sink)) == 1


def test_with_a_bad_endpoint_nothing_is_exported(setenv):
    setenv(OTEL_EXPORTER_OTLP_ENDPOINT="127.0.0.1")
    with capture_logs() as logs:
        assert read_settings() is None
    assert [each["variable"] for each in logs] == ["OTEL_EXPORTER_OTLP_ENDPOINT"]


def test_bad_headers_are_not_quoted_back(sink, setenv):
    setenv(OTEL_EXPORTER_OTLP_HEADERS="Authorization: Bearer hunter2")
    with capture_logs() as logs:
        export()
    assert "OTEL_EXPORTER_OTLP_HEADERS" in str(logs)
    assert "hunter2" not in str(logs)
