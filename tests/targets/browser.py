"""Runs JavaScript in a headless Chromium, on a page from localhost that can import onnxruntime-web."""

import base64
import json
import os
import queue
import signal
import subprocess
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

SECONDS = 180
FLAGS = [
    *("--headless", "--no-first-run", "--disable-quic", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *("--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"),  # WebGPU, computed on the CPU
]
# The package's entry points, each of which has a WebAssembly binary of its own.
BUILDS = {
    "onnxruntime-web": "ort.bundle.min.mjs",
    "onnxruntime-web/wasm": "ort.wasm.bundle.min.mjs",
    "onnxruntime-web/webgpu": "ort.webgpu.bundle.min.mjs",
}
IMPORTS = {name: f"/node_modules/onnxruntime-web/dist/{file}" for name, file in BUILDS.items()}
# The page posts each result, and gets the next call in reply.
PAGE = f"""<!doctype html>
<script type="importmap">{json.dumps({"imports": IMPORTS})}</script>
<script type="module">
window.printed = [];
console.log = (line) => printed.push(line);
for (let result = {{}}; ; ) {{
    const reply = await fetch("/", {{ method: "POST", body: JSON.stringify(result) }});
    const [source, args] = await reply.json();
    try {{
        result = {{ value: await eval(source)(...args) }};
    }} catch (error) {{
        result = {{ error: String(error) }};
    }}
}}
</script>
"""
RUN = """async (build, provider, url, feeds, options) => {
    const ort = await import(build);
    const arrays = { float16: Uint16Array, float32: Float32Array, float64: Float64Array, bool: Uint8Array,
        int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array, uint8: Uint8Array };
    const tensor = ([type, dims, data]) =>
        new ort.Tensor(type, new arrays[type](Uint8Array.fromBase64(data).buffer), dims);
    const plain = ({ type, dims, data }) =>
        [type, dims, new Uint8Array(data.buffer, data.byteOffset, data.byteLength).toBase64()];
    const session = await ort.InferenceSession.create(url, { executionProviders: [provider], ...options });
    try {
        const results = [];
        for (const feed of feeds) {
            const outputs = await session.run(Object.fromEntries(feed.map(([name, x]) => [name, tensor(x)])));
            results.push(session.outputNames.map((name) => plain(outputs[name])));
        }
        if (options.enableProfiling) session.endProfiling();
        return results;
    } finally {
        await session.release();
    }
}"""


class BrowserError(Exception):
    """An exception that the page's JavaScript threw."""


class Browser:
    """An open page, which is served the files of `root`."""

    def __init__(self, root):
        self.root, self.calls, self.results = root, queue.Queue(), queue.Queue()

    def call(self, function, *args):
        """The result of a JavaScript function, which is given as source. Both ways, values go as JSON."""
        self.calls.put([function, args])
        result = self.results.get(timeout=SECONDS)
        if "error" in result:
            raise BrowserError(result["error"])
        return result.get("value")

    def url_of(self, path):
        """Where the page finds a file that lies below the root."""
        return f"/{path.relative_to(self.root).as_posix()}"

    def run(self, path, feeds, build="onnxruntime-web/wasm", provider="wasm", **options):
        """The outputs of an ONNX file for each feed, as arrays."""
        sent = [[(name, _encoded(array)) for name, array in feed.items()] for feed in feeds]
        results = self.call(RUN, build, provider, self.url_of(path), sent, options)
        return [[_decoded(*output) for output in outputs] for outputs in results]

    def kernels(self, path, feed, build="onnxruntime-web/wasm", provider="wasm"):
        """The operator and the provider of each node that runs, once the runtime has optimized the file."""
        self.run(path, [feed], build, provider, enableProfiling=True)
        lines = self.call("() => printed.splice(0)")  # the profile goes to the console, an event to a line
        events = (json.loads(line.rstrip(","))["args"] for line in lines if '"op_name"' in line)
        return [(event["op_name"], event["provider"].removesuffix("ExecutionProvider")) for event in events]


def _encoded(array):
    return array.dtype.name, array.shape, base64.b64encode(array.tobytes()).decode()


def _decoded(dtype, dims, data):
    return np.frombuffer(base64.b64decode(data), dtype).reshape(dims).copy()


class _Handler(SimpleHTTPRequestHandler):
    def __init__(self, browser, *args):
        self.browser = browser
        super().__init__(*args, directory=browser.root)

    def do_POST(self):
        self.browser.results.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        reply = json.dumps(self.browser.calls.get()).encode()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(reply)

    def end_headers(self):
        self.send_header("Cache-Control", "no-store")
        super().end_headers()

    def log_message(self, *args):
        pass


@contextmanager
def open_browser(chromium, root, log=subprocess.DEVNULL):
    """A browser on the folder, whose node_modules has onnxruntime-web. Its console goes to `log`."""
    (root / "index.html").write_text(PAGE)
    browser = Browser(root)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, browser)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = [chromium, *FLAGS, "--enable-logging=stderr", f"--user-data-dir={root / 'profile'}"]
        if os.geteuid() == 0:  # Chromium does not start as root with its sandbox
            command.append("--no-sandbox")
        url = f"http://127.0.0.1:{server.server_port}/"
        process = subprocess.Popen([*command, url], stdout=log, stderr=log, start_new_session=True)
        try:
            browser.results.get(timeout=SECONDS)
            yield browser
        finally:
            os.killpg(process.pid, signal.SIGTERM)
            process.wait()
            server.shutdown()
