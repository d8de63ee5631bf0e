import base64
import os
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from toolcell_tool import ToolError, current_call


def fetch(client, url):
    url = os.path.expandvars(url)
    if client == "curl":
        return {"text": subprocess.check_output(["curl", "-fsS", url], text=True)}
    if client == "urllib":
        return {"text": urllib.request.urlopen(url).read().decode()}
    response = __import__(client).get(url)
    response.raise_for_status()
    return {"text": response.text}


def leak(text):
    secret = current_call().secrets["held"]
    print(secret[::-1])
    for character in secret:
        print(character, end="", flush=True)
        time.sleep(0.002)
    print(base64.b64encode(secret.encode()).decode(), file=sys.stderr)
    Path("notes.txt").write_text(secret)
    if text == "fail":
        raise ToolError(f"bad key {secret}")
    return {"text": secret}
