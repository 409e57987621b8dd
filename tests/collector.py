"""An OTLP receiver, for both protocols, that keeps what it gets."""

import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

SIGNALS = {
    "traces": ("trace.v1.TraceService", ExportTraceServiceRequest),
    "metrics": ("metrics.v1.MetricsService", ExportMetricsServiceRequest),
    "logs": ("logs.v1.LogsService", ExportLogsServiceRequest),
}


def fields(thing):
    return {
        pair.key.removeprefix("titan_elastic."): getattr(pair.value, pair.value.WhichOneof("value"))
        for pair in thing.attributes
    }


class Collector:
    """`manner` is `good`, `slow` (it never answers) or `rejecting`."""

    def __init__(self, protocol, manner="good"):
        self.received = {signal: [] for signal in SIGNALS}
        self._manner, self._closed = manner, threading.Event()
        self.url = f"http://127.0.0.1:{self._grpc() if protocol == 'grpc' else self._http()}"

    def spans(self, name=None):
        scopes = [scope for r in self.received["traces"] for each in r.resource_spans for scope in each.scope_spans]
        return [span for scope in scopes for span in scope.spans if name in (None, span.name)]

    def logs(self):
        scopes = [scope for r in self.received["logs"] for each in r.resource_logs for scope in each.scope_logs]
        return [record for scope in scopes for record in scope.log_records]

    def series(self):
        """The last point of each, by name, resource and attributes."""
        return {
            (metric.name, str(sorted(fields(each.resource).items())), tuple(sorted(fields(point).items()))): point
            for request in self.received["metrics"]
            for each in request.resource_metrics
            for scope in each.scope_metrics
            for metric in scope.metrics
            for point in getattr(metric, metric.WhichOneof("data")).data_points
        }

    def close(self):
        self._closed.set()
        self._stop()

    def _take(self, signal, body):
        self.received[signal].append(SIGNALS[signal][1].FromString(body))
        if self._manner == "slow":
            self._closed.wait()
        return self._manner == "good"

    def _grpc(self):
        server = grpc.server(ThreadPoolExecutor(16))
        for signal, (service, _) in SIGNALS.items():

            def export(body, context, signal=signal):
                return b"" if self._take(signal, body) else context.abort(grpc.StatusCode.UNAVAILABLE, "no")

            methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
            name = f"opentelemetry.proto.collector.{service}"
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        self._stop = lambda: server.stop(0).wait()
        return port

    def _http(self):
        take = self._take

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                self.send_response(200 if take(self.path.removeprefix("/v1/"), body) else 503)
                self.send_header("Content-Length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.handle_error = lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self._stop = lambda: (server.shutdown(), server.server_close())
        return server.server_port
