"""Sends GET requests until urllib3 retries one, and prints the status of each attempt of that request.

Usage: retry_after.py URL SECRET
"""

import json
import sys

import urllib3

url, secret = sys.argv[1:]
for _ in range(5):
    response = urllib3.request(
        "GET", url, headers={"x-api-key": secret}, retries=1, timeout=30
    )
    if response.retries and response.retries.history:
        print(
            json.dumps(
                [
                    *(attempt.status for attempt in response.retries.history),
                    response.status,
                ]
            )
        )
        break
