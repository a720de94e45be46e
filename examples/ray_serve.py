"""Serves a compiled folder from two replicas under Ray Serve. It needs scaledmm[serve] and ray[serve].

    scaledmm compile HuggingFaceTB/SmolLM2-135M-Instruct --quantize mxint8a8 -o smol
    serve run --app-dir examples ray_serve:build folder=$PWD/smol

On a cluster, each node needs the folder at that path, and SCALEDMM_API_KEY in its environment.
"""

import os

import scaledmm
from ray import serve

THREADS = 1  # of each replica


def build(arguments):
    def app():
        model = scaledmm.load(arguments["folder"], threads=THREADS)
        hosts = arguments.get("hosts", "").split(",")
        return scaledmm.asgi_app(model, "model", api_key=os.environ.get("SCALEDMM_API_KEY"), allowed_hosts=hosts)

    # A replica decodes its requests together, so it must get more than Ray's default of five.
    options = {"num_replicas": 2, "max_ongoing_requests": 32, "ray_actor_options": {"num_cpus": THREADS}}
    return serve.deployment(serve.ingress(app)(), name="scaledmm", **options).bind()
