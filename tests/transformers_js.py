"""Run folders in transformers.js, which tests/backends/vendors/install.sh installs."""

import contextlib
import http.server
import json
import subprocess
import threading

from browser import local_page
from nets import ROOT

PACKAGES = ROOT / "build/runtimes/web/node_modules"
LIBRARY = "@huggingface/transformers/dist"
DRIVER = ROOT / "tests/backends/vendors/pipelines.mjs"
# WebGPU on the CPU. It has no float16.
SWIFTSHADER = ("--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader")
# transformers.js would fetch this build of onnxruntime-web from a CDN.
WASM = "/packages/onnxruntime-web/dist/ort-wasm-simd-threaded.asyncify"
IN_PAGE = f"""async (jobs) => {{
    const library = await import("/packages/{LIBRARY}/transformers.min.js");
    library.env.backends.onnx.wasm.wasmPaths = {{ mjs: "{WASM}.mjs", wasm: "{WASM}.wasm" }};
    library.env.backends.onnx.wasm.numThreads = 1;
    return (await import("/driver/{DRIVER.name}")).runJobs(library, "/models/", jobs);
}}"""


def in_node(models, jobs):
    """Return each job's outputs, or its error message."""
    library = PACKAGES / LIBRARY / "transformers.node.mjs"
    command = [PACKAGES.parent / "node", DRIVER, library, models]
    printed = subprocess.check_output(command, input=json.dumps(jobs), text=True)
    return json.loads(printed.splitlines()[-1])


def in_chromium(models, jobs):
    with page_serving(models) as page:
        return page.evaluate(IN_PAGE, jobs)


@contextlib.contextmanager
def page_serving(models):
    """A tab that finds the folder `models` under /models, and npm's under /packages."""
    folders = {"models": models, "packages": PACKAGES, "driver": DRIVER.parent}

    class Handler(http.server.SimpleHTTPRequestHandler):
        def translate_path(self, path):
            first, _, rest = path[1:].partition("/")
            return str(folders.get(first, models) / rest)

        def end_headers(self):
            # Only an isolated page has a fine clock.
            self.send_header("Cross-Origin-Opener-Policy", "same-origin")
            self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
            super().end_headers()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with local_page(100, 100, SWIFTSHADER) as page:
                page.goto(f"http://127.0.0.1:{server.server_port}/")
                yield page
        finally:
            server.shutdown()
