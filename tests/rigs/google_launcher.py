"""Run Google's real launcher against a stand-in: google_launcher.py ADDRESS

It has no endpoint setting, and cancels with a bare HTTPS request, so those are replaced. Its
imports take seconds, so it is forked for each line of input: a module and its arguments, as JSON.
"""

import gc
import json
import os
import runpy
import sys
from types import SimpleNamespace

import requests
from google.auth import default
from google.cloud import aiplatform
from google.cloud.aiplatform_v1.services.job_service import JobServiceClient, transports
from google_cloud_pipeline_components.container.v1.gcp_launcher import job_remote_runner

address = sys.argv[1]
transport = transports.JobServiceRestTransport(
    host=f"http://{address}", credentials=default(["test"])[0]
)
aiplatform.gapic.JobServiceClient = lambda **_: JobServiceClient(transport=transport)
job_remote_runner.requests = SimpleNamespace(
    post=lambda url, **named: requests.post(f"http://{address}/{url.split('/', 3)[3]}", **named)
)
job_remote_runner._POLLING_INTERVAL_IN_SECONDS = 0.05
# Or each exit would go through all that was imported.
gc.freeze()
for line in sys.stdin:
    if not (pid := os.fork()):
        module, *sys.argv[1:] = json.loads(line)
        runpy.run_module(module, run_name="__main__")
        break
    print("exit code", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
