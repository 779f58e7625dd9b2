"""Reads and writes a table with pyairtable, and prints the result of each step as JSON.

Usage: airtable_client.py URL KEY BASE TABLE
"""

import json
import sys

from pyairtable import Api
from requests import HTTPError

url, secret, base_id, table_name = sys.argv[1:]
table = Api(secret, endpoint_url=url).table(base_id, table_name)


def list_new_records() -> list[object]:
    return [record["fields"] for record in table.all(formula="{name}='new ✓'")]


results: dict[str, object] = {"pages": [len(page) for page in table.iterate()]}
results["before"] = list_new_records()
record_id = table.create({"name": "new ✓"})["id"]
results["created"] = list_new_records()
table.update(record_id, {"note": "changed"})
results["updated"] = list_new_records()
# The formula is too long for a URL, so pyairtable sends it in a POST to `listRecords`.
formula = "OR({name}='row 7',{name}='" + "x" * 17000 + "')"
results["long_formula"] = len(table.all(formula=formula))
table.delete(record_id)
results["deleted"] = list_new_records()
try:
    Api("wrong", endpoint_url=url).table(base_id, table_name).first()
except HTTPError as error:
    assert error.response is not None
    results["wrong_key"] = error.response.status_code
print(json.dumps(results))
