import json
import sys

for page in range(40 * int(sys.argv[1])):
    records = [{"id": i, "name": f"user {i}", "text": "word " * (i % 200)} for i in range(1500)]
    assert json.loads(json.dumps(records)) == records
