"""Loopback servers for the other end of telemetry: an OTLP collector, and a scripted model."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2, metrics_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


def values(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}


class Collector:
    """Receives OTLP over gRPC and over HTTP."""

    def __init__(self):
        self.traces, self.metrics = [], []
        self.grpc_url = self.http_url = None

    def Export(self, request, context):
        if isinstance(request, trace_service_pb2.ExportTraceServiceRequest):
            self.traces.append(request)
            return trace_service_pb2.ExportTraceServiceResponse()
        self.metrics.append(request)
        return metrics_service_pb2.ExportMetricsServiceResponse()

    def post(self, path, body):
        kinds = {
            "/v1/traces": trace_service_pb2.ExportTraceServiceRequest,
            "/v1/metrics": metrics_service_pb2.ExportMetricsServiceRequest,
        }
        reply = self.Export(kinds[path].FromString(body), None)
        return "application/x-protobuf", reply.SerializeToString()

    def spans(self, trace_id=None):
        """Each as (service name, span)."""
        return [
            (values(group.resource.attributes)["service.name"], span)
            for request in self.traces[:]
            for group in request.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
            if trace_id in (None, span.trace_id.hex())
        ]

    def latest_metrics(self):
        return {
            metric.name: metric
            for request in self.metrics[-1:]
            for group in request.resource_metrics
            for scope in group.scope_metrics
            for metric in scope.metrics
        }


@contextmanager
def collecting():
    collector = Collector()
    server = grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    metrics_service_pb2_grpc.add_MetricsServiceServicer_to_server(collector, server)
    collector.grpc_url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        with posting_to(collector.post) as collector.http_url:
            yield collector
    finally:
        server.stop(0)


def two_sums(path, body):
    """A Chat Completions model that asks for two sums at once, then answers."""
    if json.loads(body)["messages"][-1]["role"] == "tool":
        message, reason = {"content": "They are forty-two and seventy-two."}, "stop"
    else:
        calls = [
            {
                "id": f"call_{n}",
                "type": "function",
                "function": {"name": "calculate", "arguments": json.dumps({"expression": text})},
            }
            for n, text in enumerate(["12 + 30", "9 * 8"])
        ]
        message, reason = {"content": None, "tool_calls": calls}, "tool_calls"
    reply = {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": "scripted",
        "choices": [
            {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": reason}
        ],
        "usage": {"prompt_tokens": 100, "completion_tokens": 7, "total_tokens": 107},
    }
    return "application/json", json.dumps(reply).encode()


@contextmanager
def posting_to(answer):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            kind, body = answer(self.path, self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.send_header("content-type", kind)
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
