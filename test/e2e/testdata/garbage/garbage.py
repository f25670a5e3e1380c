"""Keeps small objects in store_session, while render_page only makes garbage."""
import sys

sessions = []


def render_page(index):
    return len([f"row-{index}-{n}" for n in range(80)])


def store_session(index):
    sessions.append([f"tag-{index}-{n}" for n in range(40)])


print("ready", flush=True)
sys.stdin.readline()
for index in range(int(sys.argv[1])):
    render_page(index)
    store_session(index)
print("done", flush=True)
sys.stdin.readline()
